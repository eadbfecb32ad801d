"""Timing a language model as it generates: its prefill, its decoding, and the wait for the first token."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpuc.format.manifest import DECODE, PREFILL
from xpuc.format.pipelines import Language
from xpuc.format.sizes import evaluate
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.stepper import Query
from xpuc.support.errors import XpucError
from xpuc.support.progress import stage
from xpuc.tools.measure.subject import Subject

_PROMPT_TOKENS, _NEW_TOKENS = 512, 64
_ROUNDS = 3


@dataclass(frozen=True)
class Workload:
    """A length that is None takes its default, or what the context leaves."""

    prompt_tokens: int | None = None
    new_tokens: int | None = None
    users: int = 1


def time_generation(subject: Subject, workload: Workload, seed: int) -> dict[str, Any] | None:
    """None for an artifact that is no causal language model. Each round has new random prompts."""
    language, signatures = Language.of(subject.artifact.modules), subject.model.entries
    if language is None or PREFILL not in signatures:
        if workload != Workload():
            raise XpucError("tokens and users are for a causal language model", "leave those options out")
        return None
    context = language.context_length
    new = workload.new_tokens or min(_NEW_TOKENS, context // 2)
    prompt = workload.prompt_tokens or min(_PROMPT_TOKENS, max(context - new, 1))
    if prompt + new > context:
        raise XpucError(f"{prompt} and {new} tokens do not fit a context of {context}", "ask for fewer")
    decoder, random = Decoder(subject.model, context), np.random.default_rng(seed)
    if workload.users * (prompt + new) > decoder.capacity:
        raise XpucError(
            f"{workload.users} texts of {prompt + new} tokens do not fit a KV cache of {decoder.capacity}",
            "ask for fewer, or compile with a greater --cache-length",
        )
    stage("generate", is_timed=True)
    vocabulary = evaluate(signatures[DECODE].outputs[0].shape[-1], {})
    prompts = (
        random.integers(vocabulary, size=(workload.users, prompt)).tolist() for _ in range(_ROUNDS + 1)
    )
    _, *rounds = (_time_round(decoder, each, new) for each in prompts)
    first, prefill, decoding = map(statistics.median, zip(*rounds, strict=True))
    return {
        "prompt_tokens": prompt,
        "new_tokens": new,
        "users": workload.users,
        "first_token_ms": 1e3 * first,
        "prefill_tokens_per_second": workload.users * prompt / prefill,
        "decode_tokens_per_second": workload.users * new / decoding,
    }


def _time_round(decoder: Decoder, prompts: list[list[int]], new_tokens: int) -> tuple[float, float, float]:
    """The seconds until the first user's first token, until all have theirs, and for the rest."""
    queries = [Query(each, prompt_length=len(each)) for each in prompts]
    start = time.perf_counter()
    _following(decoder, queries[:1])
    first = time.perf_counter()
    queries = _following(decoder, queries)
    filled = time.perf_counter()
    for _ in range(new_tokens):
        queries = _following(decoder, queries)
    return first - start, filled - start, time.perf_counter() - filled


def _following(decoder: Decoder, queries: list[Query]) -> list[Query]:
    """Each text with its likeliest next token."""
    answers = decoder.answer(queries)
    return [
        Query([*each.tokens, int(own.argmax())], each.path, prompt_length=each.prompt_length)
        for each, own in zip(queries, answers, strict=True)
    ]
