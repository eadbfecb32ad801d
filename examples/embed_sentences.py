"""Rank sentences by how near they are to a query: `python examples/embed_sentences.py [QUERY]`"""

import sys
from pathlib import Path

import xpuc

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
ARTIFACT = Path("build/examples/minilm.xpu")
SENTENCES = ["Interest rates rose again.", "The kitten is napping on the couch.", "Our train leaves at noon."]

if not ARTIFACT.exists():
    print(f"Compiling {ARTIFACT}, once.", file=sys.stderr)
    ARTIFACT.parent.mkdir(parents=True, exist_ok=True)
    xpuc.compile(f"hf:{CHECKPOINT}").save(ARTIFACT)

# From here on, nothing needs PyTorch. One artifact takes any number of sentences, of any length.
query = " ".join(sys.argv[1:]) or "A cat sleeps on the sofa."
with xpuc.load_embedder(ARTIFACT) as model:
    embeddings = model.encode([query, *SENTENCES])

print(query)
for similarity, sentence in sorted(zip(embeddings[1:] @ embeddings[0], SENTENCES, strict=True), reverse=True):
    print(f"{similarity:6.2f}  {sentence}")
