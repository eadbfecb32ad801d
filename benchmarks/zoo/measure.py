"""One model's figures, as a line of JSON: `python -m benchmarks.zoo.measure NAME TARGET...`"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import xpuc
import xpuc.compiler.pipeline  # Loaded here, so that compiling is timed without it.
from benchmarks.models import Case, relative_error
from benchmarks.zoo.models import ZOO, Writer
from xpuc.compiler.language import compile_language_model
from xpuc.compiler.options import CompileOptions
from xpuc.format.manifest import DECODE, MAIN
from xpuc.pipelines.decoding.decoder import Decoder

PROMPT = "The history of the printing press begins"
NEW_TOKENS = 64


def measure(name: str, targets: Sequence[str]) -> dict[str, object]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = ZOO[name].build(ZOO[name].source)

    start = time.process_time()
    if isinstance(model, Writer):
        artifact = compile_language_model(model.module, model.tokenizer, CompileOptions(targets))
    else:
        artifact = xpuc.compile(model.module, kwargs=model.inputs, targets=targets)
    seconds = time.process_time() - start
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    errors = _writer_errors(model, artifact) if isinstance(model, Writer) else _errors(model, artifact)
    entry = DECODE if isinstance(model, Writer) else MAIN
    return {
        "torch": torch.__version__.split("+")[0],
        "error": float(np.max(errors)),
        "launches": max(len(variant.programs[entry].launches) for variant in artifact.manifest.variants),
        "seconds": seconds,
        "weight_bytes": sum(each.nbytes for each in model.module.parameters()),
        "peak_bytes": peak_kib * 1024,
    }


def _errors(case: Case, artifact: xpuc.Artifact) -> list[float]:
    wanted, errors = case.eager(), []
    for variant in artifact.manifest.variants:
        with xpuc.load_compiled(artifact, target=variant.target) as run:
            errors.append(relative_error(run(**case.arrays), wanted))
    return errors


@torch.inference_mode()
def _writer_errors(writer: Writer, artifact: xpuc.Artifact) -> list[float]:
    """Of the logits from a prefill and from a decode, once the greedy text has proved equal."""
    prompt = writer.tokenizer(PROMPT, return_tensors="pt")
    text = writer.module.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    with xpuc.load_language_model(artifact) as model:
        generation = model.generate(PROMPT, max_new_tokens=NEW_TOKENS)
        found = "".join(generation)
        context_length = model.context_length
    if len(generation.tokens) != NEW_TOKENS or generation.tokens != text[0, -NEW_TOKENS:].tolist():
        sys.exit(f"the text is not the {NEW_TOKENS} tokens of transformers: {found!r}")

    tokens, wanted, errors = text[0].tolist(), writer.module(text).logits[0], []
    for variant in artifact.manifest.variants:
        with xpuc.load_compiled(artifact, target=variant.target) as run:
            decoder = Decoder(run, context_length)
            logits = {"prefill": decoder.logits_after(tokens[:-1]), "decode": decoder.logits_after(tokens)}
            errors.append(relative_error(logits, {"prefill": wanted[-2], "decode": wanted[-1]}))
    return errors


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
