"""SmolLM2 through `generate`: the tokens a second of eight users against one, and of speculative decoding."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import transformers

import xpuc
from benchmarks.language import CHECKPOINT, _compile, _seeded
from benchmarks.timing import median_times, print_row
from benchmarks.weightless import save_programs

KINDS: dict[str, dict[str, str]] = {"bf16": {}, "fp32": {"precision": "fp32"}, "int8": {"quantize": "int8"}}
"""The first is the checkpoint's own."""
_NEW_TOKENS, _PROGRAM = 128, "batching.xpu"
_TOPICS = ("rivers", "recursion", "bread", "the moon", "chess", "trains", "bees", "money")
_PASSAGE = (
    "The comittee met on Monday to discuss the new bridge. Its members agreed that the old one, which was "
    "built in 1923, can no longer carry heavy trucks, and that work should begin before the winter."
)


def _tokens(model: xpuc.LanguageModel, question: str, **options: Any) -> list[int]:
    generation = model.generate(
        [{"role": "user", "content": question}], max_new_tokens=_NEW_TOKENS, **options
    )
    list(generation)
    return generation.tokens


def compare(kind: str, model: xpuc.LanguageModel) -> None:
    """Each user is a thread. SmolLM2's end token is banned, so that all answers have one length."""
    ask = partial(_tokens, model, logit_bias={2: -1e9})
    questions = [f"Tell me about {topic}." for topic in _TOPICS]
    with ThreadPoolExecutor(len(questions)) as pool:
        same = sum(a == b for a, b in zip(list(map(ask, questions)), pool.map(ask, questions), strict=True))
        one, all = median_times([partial(ask, questions[0]), lambda: list(pool.map(ask, questions))], 1, 3)
    rates = [1e3 * _NEW_TOKENS / one, 1e3 * _NEW_TOKENS * len(questions) / all]
    print_row(kind, *map(round, rates), f"{rates[1] / rates[0]:.2f}", f"{same} of {len(questions)}")


def _print_header() -> None:
    print_row("Weights", "One user, tokens/s", "Eight users", "Ratio", "Answers as alone", header=True)


def run(kinds: Sequence[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind in (each for each in kinds if not (folder / f"{each}.xpu").exists()):
        xpuc.compile(f"hf:{CHECKPOINT}", targets=["cpu"], **KINDS[kind]).save(folder / f"{kind}.xpu")
    _print_header()
    for kind in kinds:
        with xpuc.load_language_model(folder / f"{kind}.xpu", "cpu") as model:
            compare(kind, model)
    with xpuc.load_language_model(folder / f"{kinds[0]}.xpu", "cpu") as model:
        ask = partial(_tokens, model, f"Repeat this text, with the spelling corrected:\n{_PASSAGE}")
        assert ask() == ask(draft="prompt")
        plain, drafted = median_times([ask, partial(ask, draft="prompt")], 1, 3)
    print(f"\nCorrecting a text with {kinds[0]}, prompt lookup is {plain / drafted:.2f} times as fast.")


def prepare_gpu(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    save_programs(_compile(_seeded(), "fp16", "fp16", "vulkan-nvidia", 2048, tokenizer), folder / _PROGRAM)


def run_gpu(folder: Path) -> None:
    """The weights are seeded."""
    _print_header()
    with xpuc.load_language_model(folder / _PROGRAM, "vulkan", weights=_seeded().state_dict()) as model:
        compare("fp16", model)
