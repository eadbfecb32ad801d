"""From a file's vocabulary to a tokenizer that gives the tokens that llama.cpp gives."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import transformers
from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from xpuc.compiler.loading.gguf.reader import GgufFile, damaged
from xpuc.support.errors import XpucError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256
"""In characters. Finding a piece's merges takes the square of its length."""
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLITS = {name: (pattern,) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()} | {
    "pixtral": (GGUF_PRE_TOKENIZER_SPLITS["tekken"],),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
}
"""By `tokenizer.ggml.pre`, the patterns that cut a text into words, one after the other."""
_OLDER_SPLITS = {"phi2": "phi-2", "qwen2": "qwen2", "qwen2moe": "qwen2"}
"""By architecture, for a file from before that key."""
_LIKE_LLAMA3 = {
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "midm-2.0",
    "lfm2",
    "tekken",
    "pixtral",
}
"""They start a text with BOS, and take a word that is a token without trying any merge."""
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>"),
}
"""A file names only one end token. llama.cpp knows the others by their text."""
_PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")
"""Its other added tokens take the white space after them."""


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._architecture = file, file.get("general.architecture", str)
        self._model = self._get("model", str)
        if self._model not in ("llama", "gpt2"):
            raise self._unknown("model", self._model)
        self.tokens: list[str] = self._get("tokens", list[str])
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        self._kinds = self._for_each_token("token_type", int, TokenType.NORMAL)
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        valid = Annotated[int, msgspec.Meta(ge=0, lt=len(self.tokens))]
        roles = ("unknown", "bos", "eos", "eot", "eom")
        named = {role: self._get(f"{role}_token_id", valid, usual.get(role)) for role in roles}
        self._named = {role: number for role, number in named.items() if number is not None}

    @property
    def ends(self) -> list[int]:
        named = (number for role, number in self._named.items() if role in ("eos", "eot", "eom"))
        others = (self._ids[token] for token in _ENDS if token in self._ids)
        return list(dict.fromkeys([*named, *sorted(others)]))

    def tokenizer(self) -> Any:
        split = self._get("pre", str, _OLDER_SPLITS.get(self._architecture, "default"))
        backend = self._sentencepiece() if self._model == "llama" else self._byte_level(split)
        backend.add_tokens(self._whole_tokens())
        has_bos = self._get("add_bos_token", bool, self._model == "llama" or split in _LIKE_LLAMA3)
        around = {"bos": has_bos, "eos": self._get("add_eos_token", bool, False)}
        added = [role for role, is_added in around.items() if is_added and role in self._named]
        template = [each for each in ("bos", "$A", "eos") if each in (*added, "$A")]
        special = [{"id": role, "ids": [self._named[role]], "tokens": [self._text(role)]} for role in added]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=self._text("bos"),
            eos_token=self._text("eos"),
            chat_template=self._templates(),
        )
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=special
        )
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        """It joins the neighbours whose piece has the best score, so each way to cut a piece is a merge."""
        ids, scores = self._ids, self._for_each_token("scores", float, 0.0)
        pieces = [
            each for each in ids if self._kinds[ids[each]] == TokenType.NORMAL and len(each) <= _LONGEST_PIECE
        ]
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        backend = Tokenizer(models.BPE(ids, merges, unk_token=self._text("unknown"), byte_fallback=True))
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", bool, True):
            encoding.append(normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return backend

    def _byte_level(self, split: str) -> Tokenizer:
        if split not in _SPLITS:
            raise self._unknown("pre", split)
        pairs = (each.partition(" ")[::2] for each in self._get("merges", list[str]))
        merges = [pair for pair in pairs if all(each in self._ids for each in (*pair, "".join(pair)))]
        backend = Tokenizer(models.BPE(self._ids, merges, ignore_merges=split in _LIKE_LLAMA3))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Sequence([*steps, as_bytes]),
            decoders.ByteLevel(),
        )
        return backend

    def _whole_tokens(self) -> list[AddedToken]:
        """Those that are found in a text before it is cut. A special one is left out of what is generated."""
        ends, strips = set(self.ends), (self._architecture, self._model) == ("phi3", "llama")
        whole = []
        for token, number in self._ids.items():
            is_special = self._kinds[number] in (TokenType.CONTROL, TokenType.UNKNOWN) or number in ends
            if is_special or self._kinds[number] == TokenType.USER_DEFINED:
                rstrip = strips and token not in _PHI3_KEEPING_SPACES
                whole.append(AddedToken(token, normalized=False, special=is_special, rstrip=rstrip))
        return whole

    def _templates(self) -> Mapping[str, str] | None:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return {name: text for name, key in keys.items() if (text := self._file.get(key, str, ""))} or None

    def _text(self, role: str) -> str | None:
        return self.tokens[self._named[role]] if role in self._named else None

    def _get(self, key: str, kind: Any, *default: Any) -> Any:
        return self._file.get(f"tokenizer.ggml.{key}", kind, *default)

    def _for_each_token(self, key: str, kind: Any, default: Any) -> list[Any]:
        values: list[Any] = self._get(key, list[kind], [default] * len(self.tokens))
        if len(values) != len(self.tokens):
            raise damaged(self._file.path, f"it has {len(self.tokens)} tokens, and {len(values)} in {key}")
        return values

    def _unknown(self, key: str, value: str) -> XpucError:
        return XpucError(
            f"{self._file.path} has tokenizer.ggml.{key}={value!r}, which xpuc lacks",
            "compile the model's Hugging Face checkpoint instead, which has its tokenizer.json",
        )
