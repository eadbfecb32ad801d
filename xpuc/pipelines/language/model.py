"""Loading a language model, and turning a request for text into a search for its engine."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

from xpuc.format.artifact import Artifact
from xpuc.format.manifest import DECODE, PREFILL
from xpuc.format.pipelines import TOKENIZER, EncoderDecoder, Language, Pieces
from xpuc.format.weights import Checkpoint
from xpuc.pipelines.base import Pipeline
from xpuc.pipelines.checks import check_count, check_number
from xpuc.pipelines.decoding.beams import beam_search
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.encoder_decoder import EncoderInput, SourceDecoder
from xpuc.pipelines.decoding.engine import ActiveSearch, Engine
from xpuc.pipelines.decoding.logits import LogitsProcessor, Preferences, Sampler
from xpuc.pipelines.decoding.search import Choice, Chooser, Drafter, continuation, look_up
from xpuc.pipelines.decoding.settings import SETTINGS, Settings
from xpuc.pipelines.decoding.stepper import Stepper
from xpuc.pipelines.language.chat import Conversation, render_conversation
from xpuc.pipelines.language.generation import Generation, Stops
from xpuc.pipelines.language.grammar import Grammar, LazyGrammar, json_rule
from xpuc.pipelines.language.pieces import PieceEncoder
from xpuc.pipelines.language.tools import CallSyntax, Tool
from xpuc.pipelines.load import load_compiled, open_artifact
from xpuc.pipelines.tokenizer import Tokenizer
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike

MAX_NEW_TOKENS = 256
"""The limit where neither the caller nor the checkpoint sets one."""


class PromptTooLongError(XpucError):
    """It does not fit the model's context."""


def load_language_model(
    path: PathLike | Artifact,
    device: str | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    adapter: PathLike | None = None,
    threads: int | None = None,
) -> "LanguageModel":
    """Load a compiled language model onto a device. The arguments are those of `load_compiled`."""
    artifact, name = open_artifact(path, Language)
    language, decoding = Language.of(artifact.modules), EncoderDecoder.of(artifact.modules)
    if not ((language and decoding) or {PREFILL, DECODE} <= artifact.manifest.signatures.keys()):
        raise XpucError(
            f"{name} is not a language model: it has no entry points {PREFILL} and {DECODE}",
            "compile a causal or text-to-text model without example inputs: `xpuc compile hf:NAME`",
        )
    if language is None or TOKENIZER not in artifact.modules:
        raise XpucError(f"{name} has no tokenizer", "compile the model again, together with its tokenizer")
    settings = Settings.from_bytes(artifact.modules.get(SETTINGS, b"{}"))
    encoder = PieceEncoder(pieces, artifact.modules) if (pieces := Pieces.of(artifact.modules)) else None
    tokenizer = Tokenizer(
        artifact.modules[TOKENIZER],
        settings.split_special_tokens,
        language.end_tokens,
        encoder,
        settings.clean_up_tokenization_spaces,
    )
    model = load_compiled(artifact, device, target, weights, adapter=adapter, threads=threads)
    decoder = SourceDecoder(model, decoding) if decoding else Decoder(model, language.context_length)
    return LanguageModel(model, decoder, tokenizer, language, settings, decoding)


class LanguageModel(Pipeline):
    """A language model on a device. `load_language_model` makes one.

    Generations that overlap, in one thread or several, run in one batch. With an encoder they take turns.
    """

    def __init__(
        self,
        model: CompiledModel,
        decoder: Stepper,
        tokenizer: Tokenizer,
        language: Language,
        settings: Settings,
        decoding: EncoderDecoder | None = None,
    ) -> None:
        super().__init__(model)
        self._tokenizer, self._language, self._settings = tokenizer, language, settings
        self._decoding = decoding
        self._engine, self._batches = Engine(decoder, in_turn=bool(decoding)), decoder.batches
        self._vocabulary_size = model.entries[DECODE].outputs[0].shape[-1]

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its continuation may have together, or with an encoder, each."""
        return self._language.context_length

    def generate(
        self,
        prompt: str | Conversation,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        num_beams: int | None = None,
        logprobs: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        draft: "Literal['prompt'] | LanguageModel | None" = None,
        draft_tokens: int = 4,
    ) -> Generation:
        """Continue a text, or answer a conversation. The work is done as the result is iterated.

        Args:
            prompt: Text, or messages for the model's chat template: `[{"role": "user", "content": "Hi"}]`.
            max_new_tokens: Stop after this many, if the model has not ended the text by then. The default
                is the checkpoint's limit, or else 256.
            temperature: 0 takes the likeliest token. More samples, and more freely the higher it is.
            top_p: Sample only from the likeliest tokens that together have this probability.
            seed: Makes sampling repeatable.
            top_k: Sample only from so many of the likeliest tokens.
            min_p: Sample only from tokens that have this share of the likeliest one's probability.
            repetition_penalty: Above 1, it discourages the text's tokens. The default is the checkpoint's.
            presence_penalty: Taken off the logit of each token that has been generated.
            frequency_penalty: The same, for each time that it has.
            logit_bias: What to add to the logits of some tokens, by their ids.
            stop: The text ends before the first of these strings.
            num_beams: Follow so many texts, and give the best, all at once. The default is the checkpoint's,
                or 1 with a temperature, a schema or a forced tool.
            logprobs: Record each token's log probability, and those of so many of the likeliest.
            tools: Functions that the model may call, described as in OpenAI's protocol.
            tool_choice: `auto`, `none`, `required`, or one of `tools`, which must then be called.
            json_schema: The text is JSON that meets it.
            template_args: Further variables of the chat template, such as `enable_thinking`.
            draft: Speculate, by `prompt` lookup or with a smaller model. The text stays the same.
            draft_tokens: The most tokens that are guessed for a step.
        """
        for what, count in ("the token limit", max_new_tokens), ("draft_tokens", draft_tokens):
            if count is not None:
                check_count(what, count)
        if not isinstance(logprobs, bool | None):
            check_count("logprobs", logprobs, least=0)
        sampler = Sampler(temperature, top_p, seed, top_k or 0, min_p or 0.0)
        preferences = self._preferences(presence_penalty, frequency_penalty, logit_bias)
        settings = self._settings.with_beams(num_beams)
        if repetition_penalty is not None:
            check_number("the repetition penalty", repetition_penalty, lambda p: p > 1e-6, "a number above 0")
            settings = replace(settings, repetition_penalty=repetition_penalty)
        callable_tools, must_call = _callable_tools(tools, tool_choice)

        tokens = self._encode(prompt, tools or (), template_args)
        context = [self._decoding.start_token] if self._decoding else tokens
        limit, room = max_new_tokens or self._default_limit(len(context)), self.context_length - len(context)
        ends = self._language.end_tokens
        choose = Chooser(
            LogitsProcessor(settings, ends, context, limit, preferences, source=tokens),
            sampler,
            ends,
            self._grammar(json_schema, callable_tools, must_call),
            {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs,
        )
        found: deque[Choice] = deque()
        at_limit: Any = "max_new_tokens" if limit <= room else "context_length"
        stops = Stops(_stop_strings(stop), settings.stop_strings, ends, at_limit)
        needs_one_text = bool(temperature or choose.constraint)
        if settings.num_beams == 1 or (needs_one_text and num_beams is None):
            search = continuation(
                context,
                min(limit, room),
                choose,
                found.append,
                self._drafter(draft, len(context)),
                draft_tokens,
            )
        elif needs_one_text or draft is not None:
            raise XpucError(
                "a beam search takes no temperature, schema, forced tool or draft", "give num_beams=1"
            )
        else:
            has_stopped = partial(self._has_stopped, stops, len(context))
            search = beam_search(context, min(limit, room), choose, found.append, settings, has_stopped)
        active = ActiveSearch(
            search, found, EncoderInput.of_tokens(tokens, self.context_length) if self._decoding else None
        )
        syntax = self._call_syntax if callable_tools else None
        return Generation(
            self._engine, active, self._tokenizer, tokens, context, stops, callable_tools, syntax
        )

    def _default_limit(self, prompt_length: int) -> int:
        """A `max_length` that the prompt fills already would allow no text at all, so it does not count."""
        left = max((self._settings.max_length or 0) - prompt_length, 0)
        return self._settings.max_new_tokens or left or MAX_NEW_TOKENS

    def _has_stopped(self, stops: Stops, start: int, text: list[int]) -> bool:
        completes = self._tokenizer.completes
        return completes(text, stops.kept_strings) or completes(text[start:], stops.strings)

    def _encode(
        self, prompt: str | Conversation, tools: Sequence[Any], template_args: Mapping[str, Any] | None
    ) -> list[int]:
        if not isinstance(prompt, Sequence):
            raise XpucError(f"the prompt is a {type(prompt).__name__}", "give text, or a list of messages")
        if not prompt:
            raise XpucError("the prompt is empty", "give the model some text to start from")
        if not isinstance(prompt, str):
            text = render_conversation(self._language, prompt, tools, template_args)
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
        elif tools or template_args:
            raise XpucError(
                "tools and template_args go into the chat template, which plain text does not",
                'give messages, such as [{"role": "user", "content": "Hello"}]',
            )
        else:
            tokens = self._tokenizer.encode(prompt, add_special_tokens=True)
        if not tokens:
            raise XpucError("the tokenizer finds no token in the prompt", "give the model other text")
        if self._decoding and len(tokens) > self.context_length:
            raise PromptTooLongError(
                f"the prompt has {len(tokens)} tokens, and the encoder takes {self.context_length}",
                "split it, or compile with a greater --context-length if the model allows one",
            )
        if not self._decoding and len(tokens) >= self.context_length:
            raise PromptTooLongError(
                f"the prompt has {len(tokens)} tokens, which leaves no room "
                f"in a context of {self.context_length}",
                "shorten it, or compile with a greater --context-length if the model allows one",
            )
        return tokens

    def _preferences(
        self, presence: float, frequency: float, bias: Mapping[int, float] | None
    ) -> Preferences:
        preferences, count = Preferences(presence, frequency, bias), self._vocabulary_size
        if bias and isinstance(count, int) and max(bias) >= count:
            raise XpucError(f"logit_bias names the token {max(bias)}", f"give ids below {count}")
        return preferences

    @cached_property
    def _call_syntax(self) -> CallSyntax:
        arguments = {"add_generation_prompt": False}
        return CallSyntax.of(partial(render_conversation, self._language, arguments=arguments))

    def _grammar(self, schema: object, tools: Sequence[Tool], must_call: bool) -> Grammar | None:
        """With neither a schema nor a duty to call, only the calls of strict tools are held to anything."""
        tokenizer = self._tokenizer
        if schema is None and not must_call:
            if not any(tool.is_strict for tool in tools):
                return None
            calls = [self._call_syntax.rule(tool, tokenizer) for tool in tools]
            return LazyGrammar(calls, tokenizer, self._call_syntax.opening)
        calls = [self._call_syntax.rule(tool, tokenizer) for tool in tools]
        return Grammar(calls if must_call else [*calls, json_rule(schema)], tokenizer)

    def _drafter(self, draft: object, prompt_length: int) -> Drafter | None:
        if draft is None:
            return None
        if not self._batches:
            raise XpucError(
                "this model checks one token at a time, so a draft cannot help",
                "leave the draft out, or compile the model again if an earlier xpuc did",
            )
        if draft == "prompt":
            return look_up
        if not isinstance(draft, LanguageModel) or draft is self or draft._decoding:
            raise XpucError(f"the draft cannot be {draft!r}", 'give "prompt", or a smaller language model')
        if draft._tokenizer.vocabulary != self._tokenizer.vocabulary:
            raise XpucError("the draft model has another vocabulary", "take one with the same tokenizer")
        return partial(draft._guess, prompt_length)

    def _guess(self, prompt_length: int, text: list[int], count: int) -> list[int]:
        """As another model's draft."""
        found: deque[Choice] = deque()
        limit = min(count, self.context_length - len(text))
        search = continuation(text, limit, lambda _, logits: Choice(int(logits.argmax())), found.append)
        return [
            choice.token for choice in self._engine.results(ActiveSearch(search, found, None, prompt_length))
        ]


def _stop_strings(stop: object) -> Sequence[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, Sequence) and all(isinstance(each, str) and each for each in strings)):
        raise XpucError(f"stop cannot be {stop!r}", "give a string or a list of strings, none of them empty")
    return tuple(strings)


def _callable_tools(described: object, choice: object) -> tuple[list[Tool], bool]:
    """Those that the model may call, and whether it must."""
    if not isinstance(described, list | tuple | None):
        raise XpucError(f"tools is a {type(described).__name__}", "give a list of tools")
    tools = [Tool.of(each) for each in described or ()]
    if choice in (None, "auto", "none"):
        return ([] if choice == "none" else tools), False
    name = Tool.of(choice).name if isinstance(choice, Mapping) else choice
    if chosen := [tool for tool in tools if choice == "required" or tool.name == name]:
        return chosen, True
    raise XpucError(
        f"tool_choice is {name!r}, and there is no such tool", "name one of the tools, or give auto"
    )
