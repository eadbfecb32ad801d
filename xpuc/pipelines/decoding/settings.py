"""A checkpoint's settings for generating text, which travel in an archive member beside the tokenizer."""

import json
from dataclasses import dataclass, replace

from xpuc.format.schema import Float, Int, decode, encode, parse_document
from xpuc.pipelines.checks import check_count
from xpuc.support.errors import XpucError

SETTINGS = "generation.json"
"""The name that the compiler gives the member."""
MOST_BEAMS = 32


@dataclass(frozen=True)
class SequenceBias:
    """What is added to the logit of the last of `tokens`, when the text ends with the others."""

    tokens: tuple[Int, ...]
    bias: Float


@dataclass(frozen=True)
class Settings:
    """Each has the name and the meaning that it has in transformers. The defaults do nothing."""

    max_new_tokens: Int | None = None
    max_length: Int | None = None
    min_new_tokens: Int | None = None
    min_length: Int = 0
    stop_strings: tuple[str, ...] = ()
    sequence_bias: tuple[SequenceBias, ...] = ()
    repetition_penalty: Float = 1.0
    encoder_repetition_penalty: Float = 1.0
    no_repeat_ngram_size: Int = 0
    encoder_no_repeat_ngram_size: Int = 0
    bad_words_ids: tuple[tuple[Int, ...], ...] = ()
    forced_bos_token_id: tuple[Int, ...] = ()
    forced_eos_token_id: tuple[Int, ...] = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[Int, Float] | None = None
    suppress_tokens: tuple[Int, ...] = ()
    begin_suppress_tokens: tuple[Int, ...] = ()
    num_beams: Int = 1
    length_penalty: Float = 1.0
    early_stopping: str = "false"
    """`true`, `false` or `never`."""
    renormalize_logits: bool = False
    split_special_tokens: bool = False
    """A setting of the tokenizer that tokenizer.json does not hold."""
    clean_up_tokenization_spaces: bool = False
    """Another, which is followed for a model with an encoder."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "repetition_penalty", "encoder_repetition_penalty"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} is {value}, and must be above 0")
        if not 0 < self.num_beams <= MOST_BEAMS:
            raise ValueError(f"num_beams is {self.num_beams}, and must be from 1 to {MOST_BEAMS}")
        if self.early_stopping not in ("true", "false", "never"):
            raise ValueError(f"early_stopping is {self.early_stopping!r}")
        if not all([*self.bad_words_ids, *(each.tokens for each in self.sequence_bias)]):
            raise ValueError("bad_words_ids or sequence_bias has an empty sequence")

    def with_beams(self, count: int | None) -> "Settings":
        """The caller's `num_beams`, if it is not None."""
        if count is None:
            return self
        check_count("num_beams", count, most=MOST_BEAMS)
        return replace(self, num_beams=int(count))

    def to_bytes(self) -> bytes:
        return json.dumps(encode(self), sort_keys=True).encode()

    @staticmethod
    def from_bytes(member: bytes) -> "Settings":
        try:
            return decode(Settings, parse_document(member, SETTINGS), SETTINGS)
        except ValueError as error:
            raise XpucError(f"the artifact is damaged: {error}", "compile the model again") from error
