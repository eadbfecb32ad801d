"""Loading a language model, and streaming its text."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, PREFILL
from xpuc.format.pipelines import TOKENIZER, Language
from xpuc.format.weights import Checkpoint
from xpuc.pipelines.language.chat import Conversation, render_conversation
from xpuc.pipelines.language.logits import LogitsProcessor, Sampler
from xpuc.pipelines.language.settings import SETTINGS, Settings
from xpuc.pipelines.language.text import Tokenizer
from xpuc.pipelines.load import load_compiled
from xpuc.runtime.execution.memory import Fp16OverflowError
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike

_CHUNK = 256
"""The most tokens in one prefill, which bounds the memory that a long prompt takes."""

_WINDOW_STEP = 64
"""Attention reads the KV cache up to a multiple of this, so one recording serves that many tokens."""

_WIDER = "compile it with the precision bf16 or fp32"


class Decoder:
    """It knows which tokens the KV cache holds, so callers may take turns with unrelated sequences."""

    def __init__(self, model: CompiledModel, context_length: int) -> None:
        self._model = model
        self._context_length = context_length
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def logits_after(self, tokens: Sequence[int]) -> Array:
        with self._lock:
            if with_executor(self._model, lambda executor: executor.state.torn_by):
                self._forget()
            # The last token runs even if it is cached, since its logits are not kept.
            del self._cached[_shared_length(self._cached, tokens[:-1]) :]
            try:
                for start in range(len(self._cached), len(tokens), _CHUNK):
                    logits = self._extend(tokens[start : start + _CHUNK])
            except Fp16OverflowError as error:
                self._forget()
                raise XpucError(error.message, _WIDER) from None
            if not np.isfinite(logits.max()):
                self._forget()
                raise XpucError("the model's logits are not finite", _WIDER)
            return logits

    def _forget(self) -> None:
        """A NaN left in the KV cache would spoil later sequences too: a mask only weighs it by zero."""
        self._cached.clear()
        self._model.reset()

    def _extend(self, tokens: Sequence[int]) -> Array:
        end = len(self._cached) + len(tokens)
        window = min(end + -end % _WINDOW_STEP, self._context_length)
        mask = (np.arange(window) < end).astype(np.int64)
        step = self._model.entry(DECODE if len(tokens) == 1 else PREFILL)
        logits: Array = step(np.array([tokens], np.int64), mask[None])[0]
        self._cached += tokens
        return logits


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


MAX_NEW_TOKENS = 256
"""The limit where neither the caller nor the checkpoint sets one."""


def load_language_model(
    path: PathLike | Artifact,
    device: str | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    threads: int | None = None,
) -> "LanguageModel":
    """Load a compiled language model onto a device. The arguments are those of `load_compiled`."""
    artifact = path if isinstance(path, Artifact) else Artifact.load(path)
    name = "the artifact" if isinstance(path, Artifact) else path
    if not {PREFILL, DECODE} <= artifact.manifest.signatures.keys():
        raise XpucError(
            f"{name} is not a language model: it has no entry points {PREFILL} and {DECODE}",
            "compile a causal language model without example inputs: `xpuc compile hf:NAME`",
        )
    language = Language.of(artifact.modules)
    if language is None or TOKENIZER not in artifact.modules:
        raise XpucError(f"{name} has no tokenizer", "compile the model again, together with its tokenizer")
    settings = Settings.from_bytes(artifact.modules.get(SETTINGS, b"{}"))
    tokenizer = Tokenizer(artifact.modules[TOKENIZER], settings.split_special_tokens)
    model = load_compiled(artifact, device, target, weights, threads=threads)
    return LanguageModel(model, tokenizer, language, settings)


class LanguageModel(AbstractContextManager["LanguageModel"]):
    """A language model on a device. `load_language_model` makes one.

    Generations may overlap, in one thread or several. They share one KV cache, which each refills in turn.
    """

    def __init__(
        self, model: CompiledModel, tokenizer: Tokenizer, language: Language, settings: Settings
    ) -> None:
        self._model, self._tokenizer, self._language, self._settings = model, tokenizer, language, settings
        self._decoder = Decoder(model, language.context_length)

    @property
    def device(self) -> str:
        return self._model.device

    @property
    def target(self) -> str:
        return self._model.target

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""
        return self._language.context_length

    def generate(
        self,
        prompt: str | Conversation,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> "Generation":
        """Continue a text, or answer a conversation. The work is done as the result is iterated.

        Args:
            prompt: Text, or messages for the model's chat template: `[{"role": "user", "content": "Hi"}]`.
            max_new_tokens: Stop after this many, if the model has not ended the text by then. The default
                is the checkpoint's limit, or else 256.
            temperature: 0 takes the likeliest token. More samples, and more freely the higher it is.
            top_p: Sample only from the likeliest tokens that together have this probability.
            seed: Makes sampling repeatable.
        """
        if not (max_new_tokens is None or (isinstance(max_new_tokens, int) and max_new_tokens > 0)):
            raise XpucError(f"the token limit cannot be {max_new_tokens!r}", "give a whole number above 0")
        sampler = Sampler(temperature, top_p, seed)
        tokens = self._encode(prompt)
        if len(tokens) >= self.context_length:
            raise XpucError(
                f"the prompt has {len(tokens)} tokens, which leaves no room "
                f"in a context of {self.context_length}",
                "shorten it, or compile with a greater --context-length if the model allows one",
            )
        limit = max_new_tokens or self._default_limit(len(tokens))
        return Generation(
            self._decoder, self._tokenizer, self._language, self._settings, sampler, tokens, limit
        )

    def close(self) -> None:
        """Release the device now, rather than when the model is collected."""
        self._model.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<xpuc.LanguageModel for {self.target} on {self.device}>"

    def _default_limit(self, prompt_length: int) -> int:
        """A `max_length` that the prompt fills already would allow no text at all, so it does not count."""
        left = max((self._settings.max_length or 0) - prompt_length, 0)
        return self._settings.max_new_tokens or left or MAX_NEW_TOKENS

    def _encode(self, prompt: str | Conversation) -> list[int]:
        if not isinstance(prompt, Sequence):
            raise XpucError(f"the prompt is a {type(prompt).__name__}", "give text, or a list of messages")
        if not prompt:
            raise XpucError("the prompt is empty", "give the model some text to start from")
        if isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt, add_special_tokens=True)
        else:
            text = render_conversation(self._language, prompt)
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
        if not tokens:
            raise XpucError("the tokenizer finds no token in the prompt", "give the model other text")
        return tokens


class Generation(Iterator[str]):
    """An iterator over pieces of new text. `LanguageModel.generate` makes one."""

    tokens: list[int]
    """The new tokens so far, the end token among them."""
    stop_reason: Literal["end_token", "stop_string", "max_new_tokens", "context_length"] | None
    """`None` until it has stopped."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        language: Language,
        settings: Settings,
        sampler: Sampler,
        prompt: list[int],
        max_new_tokens: int,
    ) -> None:
        self.tokens, self.stop_reason = [], None
        self._decoder, self._tokenizer, self._sampler = decoder, tokenizer, sampler
        self._language, self._settings = language, settings
        self._pieces = tokenizer.stream(prompt, self._continue(list(prompt), max_new_tokens))

    def __next__(self) -> str:
        return next(self._pieces)

    def _continue(self, sequence: list[int], max_new_tokens: int) -> Iterator[int]:
        room = self._language.context_length - len(sequence)
        process = LogitsProcessor(self._settings, self._language.end_tokens, sequence, max_new_tokens)
        for _ in range(min(max_new_tokens, room)):
            token = self._sampler.choose(process(sequence, self._decoder.logits_after(sequence)))
            sequence.append(token)
            self.tokens.append(token)
            if token in self._language.end_tokens:
                self.stop_reason = "end_token"
                return
            yield token
            if self._tokenizer.completes(sequence, self._settings.stop_strings):
                self.stop_reason = "stop_string"
                return
        self.stop_reason = "max_new_tokens" if max_new_tokens <= room else "context_length"
