"""Texts to vectors, and pairs of texts to scores, as sentence-transformers computes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import TOKENIZER, Embedding
from xpuc.format.weights import Checkpoint
from xpuc.pipelines.base import Pipeline, inferring
from xpuc.pipelines.checks import check_count
from xpuc.pipelines.load import load_compiled, open_artifact
from xpuc.pipelines.tokenizer import check_text, read_tokenizer, reporting
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike
from xpuc.support.progress import counting
from xpuc.support.wording import list_some

POOL = "pool"
"""The entry point that averages the tokens of an encoder that has no pooling of its own."""

Floats: TypeAlias = NDArray[np.float32]
OnBatch: TypeAlias = Callable[[int, int], object]
"""Hears how many texts and how many tokens each finished batch had."""

ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Tanh": np.tanh,
    "ReLU": lambda logits: np.maximum(logits, 0),
    "Softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)),
}
"""From a cross-encoder's logits to its scores, by their names in `torch.nn`."""

_SORTED_TOGETHER = 16384
"""Texts. It bounds the memory for tokens, and how long progress stands still."""


class Batching(NamedTuple):
    """How texts are cut into batches on a family of devices. All numbers count tokens."""

    size: int
    padding: int
    """So much padding costs about as much as one more call with a new shape."""
    step: int
    """Where the padding allows it, a length is a multiple of this, so that later calls replay a recording."""


# The CPU is at its full rate with few tokens, and pays for each. A GPU needs many, and idles between calls.
_BATCHING = {
    "cpu": Batching(size=2048, padding=24, step=4),
    "gpu": Batching(size=16384, padding=2048, step=16),
}


def cut_batches(lengths: NDArray[np.int64], limits: Batching, longest: int) -> Iterator[tuple[slice, int]]:
    """For `lengths` that fall, each batch's texts and its padded length."""
    start = 0
    while start < len(lengths):
        length = max(int(lengths[start]), 1)
        padding = np.cumsum(length - lengths[start : start + max(limits.size // length, 1)])
        rows = max(int(np.searchsorted(padding, limits.padding, "right")), 1)
        extra = -length % limits.step
        if padding[rows - 1] + rows * extra <= limits.padding and length + extra <= longest:
            length += extra
        yield slice(start, start + rows), length
        start += rows


class Embedder(Pipeline):
    """A model that embeds texts, or a cross-encoder, which scores pairs. `load_embedder` makes one.

    Threads may share it; their batches take turns.
    """

    def __init__(self, model: CompiledModel, artifact: Artifact, settings: Embedding) -> None:
        super().__init__(model)
        self._settings = settings
        self._tokenizer = read_tokenizer(artifact.modules[TOKENIZER], settings.split_special_tokens)
        self._inputs = [spec.name for spec in model.signature.inputs]
        family = next(each.family for each in artifact.manifest.variants if each.target == model.target)
        self._batching = _BATCHING[family]
        if settings.pad_token is None:
            self._batching = self._batching._replace(padding=0)
        tokens = model.signature.inputs[0].shape[1]
        self._shortest, self._longest = next(
            ((each.lower, each.upper or 2**62) for each in model.signature.symbols if each.name == tokens),
            (1, 0),
        )
        result = model.signature.result
        output = result.children[result.keys.index(settings.result)].index
        self._width = int(model.signature.outputs[output].shape[-1])  # type: ignore[arg-type]

    @property
    def is_cross_encoder(self) -> bool:
        """If so it has `score` and `rank`, and else `encode`."""
        return self._settings.result == "logits"

    @property
    def width(self) -> int:
        """Of an embedding, or the number of a cross-encoder's labels."""
        return self._width

    @property
    def max_length(self) -> int | None:
        """The tokens that are kept of a longer text or pair."""
        return (self._tokenizer.truncation or {}).get("max_length")

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that `prompt_name` puts before each input."""
        return dict(self._settings.prompts)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        on_batch: OnBatch | None = None,
    ) -> Floats:
        """A row for each text, in their order. A single string gives a single vector.

        Args:
            prompt_name: One of `prompts`, such as `query`, instead of the model's default prompt.
            prompt: A text to put before each, instead of that.
            dimensions: Keep so many leading ones, for a model that was trained for it.
            normalize: Scale each row to length 1, after that.
            on_batch: Called with the numbers of texts and tokens after each batch, and may raise to stop.
        """
        if self.is_cross_encoder:
            raise XpucError(
                "the model is a cross-encoder, which makes no embeddings", "use its `score` or `rank`"
            )
        if dimensions is not None:
            check_count("dimensions", dimensions, most=self._width)
        prefix = self._prompt(prompt_name, prompt)
        listed = [texts] if isinstance(texts, str) else _as_list(texts, "texts")
        inputs = [prefix + check_text(text, f"text {number}") for number, text in enumerate(listed)]
        rows = np.ascontiguousarray(self._run(inputs, prefix, "embed", "text", on_batch)[:, :dimensions])
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows.reshape(-1) if isinstance(texts, str) else rows

    def score(
        self,
        pairs: Iterable[Sequence[str]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        on_batch: OnBatch | None = None,
    ) -> Floats:
        """A cross-encoder's score for each pair, or a row of them if it has several labels.

        The options are those of `encode`. A prompt goes before each pair's first text.
        """
        if not self.is_cross_encoder:
            raise XpucError(
                "the model is no cross-encoder, and scores no pairs", "compare the vectors from its `encode`"
            )
        prefix, inputs = self._prompt(prompt_name, prompt), []
        for number, pair in enumerate(_as_list(pairs, "pairs")):
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise XpucError(f"pair {number} is not two texts", "give a list like [(query, document)]")
            first, second = (check_text(text, f"a text of pair {number}") for text in pair)
            inputs.append((prefix + first, second))
        scores = ACTIVATIONS[self._settings.activation](self._run(inputs, prefix, "score", "pair", on_batch))
        return scores[:, 0] if self._width == 1 else scores

    def rank(
        self, query: str, documents: Iterable[str], top_k: int | None = None, **options: Any
    ) -> list[tuple[int, float]]:
        """The index and the score of each document, the best first. `options` are those of `score`."""
        if self.is_cross_encoder and self._width != 1:
            raise XpucError(f"the model has {self._width} labels, and ranking needs one", "use its `score`")
        if top_k is not None:
            check_count("top_k", top_k)
        scores = self.score([(query, each) for each in _as_list(documents, "documents")], **options)
        return [(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")[:top_k]]

    def _prompt(self, name: str | None, text: str | None) -> str:
        if name is None:
            return self._settings.default_prompt if text is None else check_text(text, "the prompt")
        if text is not None:
            raise XpucError("both a prompt and a prompt's name are given", "leave one out")
        if not isinstance(name, str) or name not in self._settings.prompts:
            known = list_some(self._settings.prompts)
            raise XpucError(
                f"the model has no prompt named {name!r}",
                f"choose from {known}, or give the prompt's text" if known else "give the prompt's text",
            )
        return self._settings.prompts[name]

    def _run(self, inputs: list[Any], prompt: str, verb: str, noun: str, on_batch: OnBatch | None) -> Floats:
        results = np.empty((len(inputs), self._width), np.float32)
        skipped = self._prompt_length(prompt)
        with counting(verb, len(inputs), noun) as advance:
            for start in range(0, len(inputs), _SORTED_TOGETHER):
                tokens, types = self._tokenize(inputs[start : start + _SORTED_TOGETHER])
                lengths = np.array([len(each) for each in tokens], np.int64)
                order = np.argsort(-lengths, kind="stable")
                for batch, length in cut_batches(lengths[order], self._batching, self._longest):
                    rows = order[batch]
                    results[start + rows] = self._call(
                        [tokens[row] for row in rows], [types[row] for row in rows], length, skipped
                    )
                    advance(len(rows))
                    if on_batch:
                        on_batch(len(rows), int(lengths[rows].sum()))
        return results

    def _tokenize(self, inputs: list[Any]) -> tuple[list[list[int]], list[list[int]]]:
        """The tokens of each, and their types. An encoding holds all that was cut off, and is not kept."""
        tokens, types = [], []
        with reporting("the artifact's tokenizer fails on a text"):
            for start in range(0, len(inputs), 256):
                for encoding in self._tokenizer.encode_batch_fast(inputs[start : start + 256]):
                    tokens.append(encoding.ids)
                    types.append(encoding.type_ids)
        return tokens, types

    def _prompt_length(self, prompt: str) -> int:
        """The tokens that a pooling may leave out. A special token at the end belongs to the text."""
        tokens = self._tokenize([prompt])[0][0] if prompt else []
        return len(tokens) - bool(tokens and tokens[-1] in self._settings.special_tokens)

    def _call(self, tokens: list[list[int]], types: list[list[int]], length: int, skipped: int) -> Any:
        mask = np.arange(max(length, self._shortest)) < np.array([len(each) for each in tokens])[:, None]
        arrays = {
            "input_ids": np.full(mask.shape, self._settings.pad_token or 0, np.int64),
            "token_type_ids": np.zeros(mask.shape, np.int64),
            "attention_mask": mask.astype(np.int64),
            "prompt_length": np.full(len(mask), skipped, np.int64),
        }
        arrays["input_ids"][mask] = np.concatenate(tokens)
        arrays["token_type_ids"][mask] = np.concatenate(types)
        with inferring():
            result = self._model(**{name: arrays[name] for name in self._inputs})[self._settings.result]
            if self._settings.result == "last_hidden_state":
                return self._model.entry(POOL)(result, arrays["attention_mask"])
        return result


def load_embedder(
    path: PathLike | Artifact,
    device: str | CompiledModel | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    adapter: PathLike | None = None,
    threads: int | None = None,
) -> Embedder:
    """Load a model that embeds texts, or a cross-encoder. The arguments are those of `load_compiled`."""
    artifact, name = open_artifact(path, Embedding)
    settings = Embedding.of(artifact.modules)
    if settings is not None and settings.refusal:
        raise XpucError(
            f"{name} cannot take texts: {settings.refusal}",
            "tokenize them yourself, and call the model from `load_compiled`",
        )
    if settings is None or TOKENIZER not in artifact.modules:
        raise XpucError(
            f"{name} was not compiled to embed texts, or by an older xpuc",
            "compile again, without --input, from a model of sentence-transformers with its tokenizer",
        )
    result = artifact.manifest.signatures[artifact.manifest.main].result
    if settings.result not in result.keys:
        raise XpucError(f"{name} has no result {settings.result!r} to read", "compile it again")
    with ExitStack() as stack:
        model = stack.enter_context(
            load_compiled(artifact, device, target, weights, adapter=adapter, threads=threads)
        )
        embedder = Embedder(model, artifact, settings)
        stack.pop_all()
    return embedder


def _as_list(items: Iterable[Any], what: str) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise XpucError(f"the {what} are a {type(items).__name__}", "give a list")
    return list(items)
