"""Text to text beside transformers' `generate` on the CPU, in float32.

A time is that of a whole request, from text to text.
"""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import xpuc
from benchmarks.timing import median_times, print_row

MODELS = ("google-t5/t5-small", "google/flan-t5-small")
ARTICLE = (
    "The committee met on Tuesday morning to discuss the new budget. Several members thought that the "
    "plan was too expensive, and asked for more time to study it. The chairman explained that the old "
    "bridge over the river had to be repaired before the winter. He said that thousands of people cross "
    "it every day on their way to work. After a long debate, they agreed to vote next week. In other "
    "news, the weather will be cold and windy tomorrow, with rain in the afternoon. Farmers are happy, "
    "because the summer has been very dry. The local football team won its third game in a row, and is "
    "now at the top of the league. The coach thanked the players and the fans for their support. Finally, "
    "the library will be closed on Monday for a public holiday. It will open again at nine on the "
    "following day. Children who borrowed books during the summer are asked to bring them back before "
    "school starts. That is all for today. Thank you for listening, and have a pleasant evening."
)
_PROMPTS = {
    "translate": f"translate English to German: {'.'.join(ARTICLE.split('.')[:2])}.",
    "summarize": f"summarize: {ARTICLE}",
}
_MAX_NEW_TOKENS = 64


def threads() -> int:
    """As many as xpuc takes."""
    return int(os.environ.get("XPUC_THREADS") or len(os.sched_getaffinity(0)))


def compiled(name: str, folder: Path, quantize: str | None = None) -> Path:
    path = folder / f"{Path(name).name}{f'-{quantize}' if quantize else ''}.xpu"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        xpuc.compile(f"hf:{name}", targets=["cpu"], precision="fp32", quantize=quantize).save(path)
    return path


def _our_tokens(model: xpuc.LanguageModel, prompt: str, beams: int) -> list[int]:
    generation = model.generate(prompt, num_beams=beams, max_new_tokens=_MAX_NEW_TOKENS)
    "".join(generation)
    return generation.tokens


def _peer_tokens(peer: Any, tokenizer: Any, prompt: str, beams: int) -> list[int]:
    inputs = tokenizer(prompt, return_tensors="pt")
    (tokens,) = peer.generate(**inputs, num_beams=beams, max_new_tokens=_MAX_NEW_TOKENS)
    tokenizer.decode(tokens, skip_special_tokens=True)
    return list(tokens[1:].tolist())


def _compare(name: str, model: xpuc.LanguageModel, widths: Sequence[int]) -> None:
    torch.set_num_threads(threads())
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for task, prompt in _PROMPTS.items():
        for beams in widths:
            calls = [
                partial(_peer_tokens, peer, tokenizer, prompt, beams),
                partial(_our_tokens, model, prompt, beams),
            ]
            expected, found = (call() for call in calls)
            theirs, ours = median_times(calls, 3, 1)
            lengths = f"{len(tokenizer(prompt).input_ids)} to {len(found)}"
            times = f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.2f}"
            print_row(name, task, lengths, beams, "yes" if found == expected else "no", *times)


def run(models: Sequence[str], beams: Sequence[int], folder: Path) -> None:
    columns = "Model", "Task", "Tokens", "Beams", "Same tokens", "transformers, ms", "xpuc, ms", "Speed-up"
    print_row(*columns, header=True)
    for name in models:
        with xpuc.load_language_model(compiled(name, folder), "cpu") as model:
            _compare(name, model, beams)
