"""Loading a speech model, and transcribing audio window by window."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.pipelines import TOKENIZER, EncoderDecoder, Speech
from xpuc.format.weights import Checkpoint
from xpuc.pipelines.base import Pipeline
from xpuc.pipelines.decoding.beams import beam_search
from xpuc.pipelines.decoding.encoder_decoder import EncoderInput, SourceDecoder
from xpuc.pipelines.decoding.engine import ActiveSearch, Engine
from xpuc.pipelines.decoding.logits import LogitsProcessor, Sampler
from xpuc.pipelines.decoding.search import Choice, Chooser, continuation
from xpuc.pipelines.decoding.settings import SETTINGS, Settings
from xpuc.pipelines.load import load_compiled, open_artifact
from xpuc.pipelines.speech.audio import Audio
from xpuc.pipelines.speech.timestamps import enforce_timestamps, split_window
from xpuc.pipelines.speech.transcript import Segment, Transcript
from xpuc.pipelines.speech.windows import Windows
from xpuc.pipelines.tokenizer import Tokenizer
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike
from xpuc.support.progress import showing, stage
from xpuc.support.wording import list_some

TASKS = ("transcribe", "translate")

_ENGLISH = "en"
_LONGEST_TOKEN = 64
"""Characters. It bounds the prompts that are worth tokenizing."""


def load_speech_recognizer(
    path: PathLike | Artifact,
    device: str | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    adapter: PathLike | None = None,
    threads: int | None = None,
) -> "SpeechRecognizer":
    """Load a compiled speech model onto a device. The arguments are those of `load_compiled`."""
    artifact, name = open_artifact(path, Speech)
    speech, decoding = Speech.of(artifact.modules), EncoderDecoder.of(artifact.modules)
    if speech is None or decoding is None or TOKENIZER not in artifact.modules:
        raise XpucError(
            f"{name} is not a speech recognizer",
            "compile a Whisper model and its tokenizer without example inputs: "
            "`xpuc compile hf:openai/whisper-base`",
        )
    settings = Settings.from_bytes(artifact.modules.get(SETTINGS, b"{}"))
    tokenizer = Tokenizer(artifact.modules[TOKENIZER], split_special_tokens=True)
    model = load_compiled(artifact, device, target, weights, adapter=adapter, threads=threads)
    return SpeechRecognizer(model, tokenizer, speech, decoding, settings)


class SpeechRecognizer(Pipeline):
    """A speech model on a device. `load_speech_recognizer` makes one.

    Transcriptions may overlap, in one thread or several. They take turns, a window at a time.
    """

    def __init__(
        self,
        model: CompiledModel,
        tokenizer: Tokenizer,
        speech: Speech,
        decoding: EncoderDecoder,
        settings: Settings,
    ) -> None:
        super().__init__(model)
        self._tokenizer, self._speech = tokenizer, speech
        self._decoding, self._settings = decoding, settings
        self._engine = Engine(SourceDecoder(model, decoding), in_turn=True)

    @property
    def languages(self) -> list[str]:
        """The codes of those that the model knows."""
        return sorted(self._speech.languages) or [_ENGLISH]

    def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        task: str = "transcribe",
        *,
        prompt: str | None = None,
        num_beams: int | None = None,
        timestamps: bool = True,
        max_seconds: float | None = None,
    ) -> Transcript:
        """Write down what is said in audio of any length.

        Args:
            audio: The path of a WAV, FLAC, MP3 or OGG file, such a file open in binary, or `(samples, rate)`.
            language: The one that is spoken, by its code or its English name. The default is to detect it.
            task: `transcribe`, or `translate` for English text.
            prompt: Text that might have come before, which suggests spellings and a style.
            num_beams: How many texts to follow at once. The default is the checkpoint's, or else 1.
            timestamps: False makes one segment of each window, for a model that was tuned without them.
            max_seconds: Refuse longer audio.
        """
        with showing():
            return self.stream(
                audio,
                language,
                task,
                prompt=prompt,
                num_beams=num_beams,
                timestamps=timestamps,
                max_seconds=max_seconds,
            ).result()

    def stream(
        self,
        audio: Audio,
        language: str | None = None,
        task: str = "transcribe",
        *,
        prompt: str | None = None,
        num_beams: int | None = None,
        timestamps: bool = True,
        max_seconds: float | None = None,
    ) -> "Transcription":
        """As `transcribe`, but a window is transcribed only when iterating reaches it.

        The call itself checks all of the audio and detects the language. A file must stay open meanwhile.
        """
        if not (max_seconds is None or (isinstance(max_seconds, Real) and max_seconds > 0)):
            raise XpucError(f"max_seconds cannot be {max_seconds!r}", "give a number above 0")
        speech, settings = self._speech, self._settings.with_beams(num_beams)
        code, task_tokens, context = self._code_of(language), self._task_tokens(task), self._context(prompt)

        stage("read the audio")
        windows, frame = Windows(self._model, speech, audio, max_seconds), 0
        while (source := windows.at(frame)) is None and frame + speech.window_frames < windows.frames:
            frame += speech.window_frames
        code = code or (self._detect_language(source) if source else _ENGLISH)
        prefix = [*context, self._decoding.start_token]
        prefix += [speech.languages[code], *task_tokens] if code in speech.languages else []
        prefix += [] if timestamps else [speech.no_timestamps_token]
        segments = self._segments(windows, frame, source, partial(self._decode, prefix, settings, timestamps))
        return Transcription(segments, code, windows.duration)

    def _code_of(self, language: str | None) -> str | None:
        """None if it is to be detected."""
        if language is None:
            return self._speech.language if self._speech.languages else _ENGLISH
        name = str(language).strip().lower()
        code = self._speech.language_names.get(name, name)
        if code not in self.languages:
            raise XpucError(
                f"the model does not know the language {language!r}",
                f"choose from {list_some(self.languages, 120)}",
            )
        return code

    def _task_tokens(self, task: str) -> list[int]:
        if task not in TASKS:
            raise XpucError(f"the task {task!r} is unknown", f"choose from {', '.join(TASKS)}")
        if task in self._speech.tasks:
            return [self._speech.tasks[task]]
        if task == "translate":
            raise XpucError("the model knows only English, and cannot translate", "use a multilingual model")
        return []

    def _context(self, prompt: str | None) -> list[int]:
        if not isinstance(prompt, str | None):
            raise XpucError(f"the prompt is a {type(prompt).__name__}", "give text")
        if not (prompt and (text := prompt.strip())):
            return []
        if self._speech.prompt_token is None:
            raise XpucError("the model has no token to start a prompt with", "leave out the prompt")
        most = self._decoding.context_length // 2 - 1
        tokens = self._tokenizer.encode(f" {text[: most * _LONGEST_TOKEN]}", add_special_tokens=False)
        if len(tokens) > most or len(text) > most * _LONGEST_TOKEN:
            raise XpucError(f"the prompt has more than {most} tokens", "shorten it")
        if max(tokens, default=0) >= self._speech.end_token:
            raise XpucError(
                "the prompt holds one of the model's control tokens", "leave out what is in <|...|>"
            )
        return [self._speech.prompt_token, *tokens]

    def _detect_language(self, source: EncoderInput) -> str:
        codes, found = {token: code for code, token in self._speech.languages.items()}, deque[Choice]()
        search = continuation(
            [self._decoding.start_token],
            1,
            lambda _, logits: Choice(max(codes, key=logits.item)),
            found.append,
        )
        (choice,) = self._engine.results(ActiveSearch(search, found, source))
        return codes[choice.token]

    def _segments(
        self,
        windows: Windows,
        frame: int,
        source: EncoderInput | None,
        decode: Callable[[EncoderInput], list[int]],
    ) -> Iterator[list[Segment]]:
        """Those of each window. `source` is the first, which starts at `frame`."""
        speech = self._speech

        def seconds(frames: int) -> float:
            return min(frames * speech.hop_samples / speech.sampling_rate, windows.duration)

        while True:
            stage(f"transcribe, {seconds(frame):.0f} of {windows.duration:.0f} s")
            spans, frames = split_window(speech, decode(source) if source else [], windows.count(frame))
            yield [
                Segment(seconds(frame + span.start), seconds(frame + span.end), text)
                for span in spans
                if (text := "".join(self._tokenizer.stream([], span.tokens))).strip()
            ]
            frame += frames
            if frame >= windows.frames or seconds(frame) == windows.duration:
                return
            source = windows.at(frame)

    def _decode(
        self, prefix: list[int], settings: Settings, timestamps: bool, source: EncoderInput
    ) -> list[int]:
        """One window's tokens, less the end token."""
        ends, room = [self._speech.end_token], self._decoding.context_length - len(prefix)
        limit = min(settings.max_new_tokens or settings.max_length or room, room)
        penalize = LogitsProcessor(settings, ends, prefix, limit)

        def process(tokens: Sequence[int], logits: Array) -> Array:
            logits = penalize(tokens, logits)
            return enforce_timestamps(self._speech, tokens[len(prefix) :], logits) if timestamps else logits

        choose, found = Chooser(process, Sampler(0.0, 1.0, 0), ends), deque[Choice]()
        if settings.num_beams > 1:
            search = beam_search(prefix, limit, choose, found.append, settings)
        else:
            search = continuation(prefix, limit, choose, found.append)
        return [
            each.token
            for each in self._engine.results(ActiveSearch(search, found, source))
            if not each.is_last
        ]


class Transcription(Iterator[Segment]):
    """An iterator over the segments of some audio. `SpeechRecognizer.stream` makes one."""

    language: str
    """The code of the one that is spoken."""
    duration: float
    """The audio's, in seconds."""

    def __init__(self, windows: Iterator[list[Segment]], language: str, duration: float) -> None:
        self.language, self.duration = language, duration
        self._windows: Iterator[list[Segment]] = windows
        self._segments: list[Segment] = []
        self._given, self._is_broken = 0, False

    def __next__(self) -> Segment:
        while self._given == len(self._segments):
            if not self.advance():
                raise StopIteration
        self._given += 1
        return self._segments[self._given - 1]

    def advance(self) -> bool:
        """Transcribe one more window, which may hold no segment. False if none is left."""
        if self._is_broken:
            raise XpucError("the transcription has failed or was interrupted", "start it again")
        self._is_broken = True
        segments = next(self._windows, None)
        self._segments += segments or ()
        self._is_broken = False
        return segments is not None

    def result(self) -> Transcript:
        """Transcribe what is left, and give all of it, with the segments that were iterated already."""
        while self.advance():
            pass
        return Transcript(list(self._segments), self.language, self.duration)
