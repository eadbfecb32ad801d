"""Speech to text, with a model of the Whisper family."""

from xpuc.pipelines.speech.recognizer import SpeechRecognizer, Transcription, load_speech_recognizer
from xpuc.pipelines.speech.transcript import FORMATS, Segment, Transcript

__all__ = ["FORMATS", "Segment", "SpeechRecognizer", "Transcript", "Transcription", "load_speech_recognizer"]
