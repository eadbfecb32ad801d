"""An encoder-decoder of transformers, for text or speech: the encoder runs once, the decoder on caches."""

from xpuc.compiler.seq2seq.speech import compile_speech_recognizer, is_speech_recognizer
from xpuc.compiler.seq2seq.text import compile_text_to_text, is_text_to_text

__all__ = ["compile_speech_recognizer", "compile_text_to_text", "is_speech_recognizer", "is_text_to_text"]
