"""From a model of the Whisper family to an artifact that transcribes."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from xpuc.compiler.frontend import Source
from xpuc.compiler.language.build import generation_settings, save_tokenizer
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.seq2seq.build import Parts, compile_with, describe_decoder
from xpuc.compiler.seq2seq.steps import entry_points
from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import SPECTROGRAM, TOKENIZER, Speech
from xpuc.pipelines.decoding.settings import SETTINGS
from xpuc.pipelines.speech.recognizer import TASKS
from xpuc.support.errors import XpucError

_LACKING = (
    *("condition_on_prev_tokens", "no_speech_threshold", "force_unique_generate_call", "stop_strings"),
    "encoder_no_repeat_ngram_size",
)
_MULTILINGUAL_VOCABULARY = 51865
"""OpenAI tells its multilingual models by this size, and an old checkpoint has no other sign."""


def is_speech_recognizer(loaded: Loaded) -> bool:
    return isinstance(loaded.model, WhisperGenerationMixin) and loaded.tokenizer is not None


def compile_speech_recognizer(
    loaded: Loaded, options: CompileOptions, progress: Callable[[str], None]
) -> Artifact:
    return compile_with(loaded, partial(_parts, loaded, options), "transcribe", options, progress)


class LogMel(torch.nn.Module):
    """A window of Whisper's spectrogram, from samples that have been padded for its first and last frame."""

    hann_window: Tensor
    mel_bins: Tensor
    """For each filter, a run of frequencies outside which it is zero."""
    mel_weights: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self._hop = extractor.hop_length
        self.register_buffer("hann_window", torch.hann_window(extractor.n_fft), persistent=False)
        filters = torch.from_numpy(extractor.mel_filters).T.float()
        width = int(filters.count_nonzero(1).max())
        bins = (filters != 0).int().argmax(1).clamp(max=filters.shape[1] - width)[:, None] + torch.arange(
            width
        )
        self.register_buffer("mel_bins", bins, persistent=False)
        self.register_buffer("mel_weights", filters.gather(1, bins), persistent=False)

    def forward(self, samples: Tensor, frames: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """Only the first `frames` count. `peak` is that of other windows, and the result's includes it."""
        window = self.hann_window
        spectrum = torch.stft(
            samples, len(window), self._hop, window=window, center=False, return_complex=True
        )
        power = torch.view_as_real(spectrum).square().sum(-1)
        # No matmul, which `precision` and `quantize` would narrow: the power spans fifteen decades.
        levels = (self.mel_weights[:, :, None] * power[self.mel_bins]).sum(1).clamp(min=1e-10).log10()
        exists = torch.arange(levels.shape[1]) < frames
        peak = torch.maximum(peak, levels.where(exists, -torch.inf).amax())
        return ((torch.maximum(levels, peak - 8) + 4) / 4).where(exists, 0)[None], peak


def _parts(loaded: Loaded, options: CompileOptions) -> Parts:
    model: Any = loaded.model
    tokenizer = getattr(loaded.tokenizer, "tokenizer", loaded.tokenizer)
    extractor = _feature_extractor(loaded)
    given = [name for name in _LACKING if getattr(model.generation_config, name, None)]
    given += [name for name in ("dither", "padding_value") if getattr(extractor, name)]
    if given:
        raise XpucError(f"it sets {', '.join(given)}, which xpuc lacks", "remove that from the checkpoint")
    speech = _describe(model, tokenizer, extractor)
    settings = generation_settings(model.generation_config, tokenizer)
    decoding = describe_decoder(model, settings, model.config.max_target_positions)

    noise = torch.randn(speech.padded_samples, generator=torch.Generator().manual_seed(0)) / 10
    log_mel, inputs = LogMel(extractor), (noise, torch.tensor(speech.window_frames), torch.tensor(-10.0))
    sources = entry_points(model, log_mel(*inputs)[0], decoding, None, options.precision)
    members = {TOKENIZER: save_tokenizer(tokenizer), SETTINGS: settings.to_bytes()}
    return sources | {
        SPECTROGRAM: Source(log_mel, inputs)
    }, members | speech.as_members() | decoding.as_members()


def _feature_extractor(loaded: Loaded) -> Any:
    """That of a processor which was given as the tokenizer, or the checkpoint's, or else Whisper's usual."""
    if extractor := getattr(loaded.tokenizer, "feature_extractor", None):
        return extractor
    model: Any = loaded.model
    settings = {"feature_size": model.config.num_mel_bins}
    for name, part in ("preprocessor_config.json", None), ("processor_config.json", "feature_extractor"):
        if loaded.find and (path := loaded.find("", name)):
            content = json.loads(Path(path).read_bytes())
            settings |= content.get(part, {}) if part else content
    names = ("feature_size", "sampling_rate", "hop_length", "n_fft", "padding_value", "dither")
    return WhisperFeatureExtractor(**{name: settings[name] for name in names if name in settings})


def _describe(model: Any, tokenizer: Any, extractor: Any) -> Speech:
    """Where an old checkpoint's settings do not name a token, its tokenizer does."""
    config, vocabulary, encoder = model.generation_config, tokenizer.get_vocab(), model.get_encoder()
    named = {
        found[1]: token for text, token in vocabulary.items() if (found := re.fullmatch(r"<\|(\w+)\|>", text))
    }

    def setting(name: str, otherwise: Any = None) -> Any:
        return otherwise if (value := getattr(config, name, None)) is None else value

    listed = {text.strip("<|>"): token for text, token in setting("lang_to_id", {}).items()}
    languages, tasks = {}, {}
    if setting("is_multilingual", bool(listed) or model.config.vocab_size >= _MULTILINGUAL_VOCABULARY):
        languages = listed or {code: named[code] for code in TO_LANGUAGE_CODE.values() if code in named}
        tasks = setting("task_to_id", {task: named[task] for task in TASKS if task in named})
    names = {name: code for name, code in TO_LANGUAGE_CODE.items() if code in (languages or ["en"])}
    forced = dict(setting("forced_decoder_ids", getattr(model.config, "forced_decoder_ids", None)) or ())
    language = next((code for code, token in languages.items() if token == forced.get(1)), None)
    if languages and setting("language"):
        language = str(config.language).lower().strip("<|>")

    ends = setting("eos_token_id")
    stride = encoder.conv1.stride[0] * encoder.conv2.stride[0]
    speech = Speech(
        sampling_rate=extractor.sampling_rate,
        frame_samples=extractor.n_fft,
        hop_samples=extractor.hop_length,
        window_frames=model.config.max_source_positions * stride,
        timestamp_frames=stride,
        end_token=(ends[0] if isinstance(ends, list) and len(ends) == 1 else ends) or 0,
        no_timestamps_token=setting("no_timestamps_token_id", named.get("notimestamps", 0)),
        prompt_token=setting("prev_sot_token_id", named.get("startofprev")),
        latest_first_timestamp=setting("max_initial_timestamp_index"),
        languages=languages,
        language_names=names,
        tasks=tasks,
        language=names.get(language or "", language),
    )
    problems = speech.problems() if isinstance(speech.end_token, int) else ["there are several end tokens"]
    for problem in problems:
        raise XpucError(
            f"in its settings, {problem}", "take generation_config.json from the model it was tuned from"
        )
    return speech
