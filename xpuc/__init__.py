"""An ahead-of-time compiler from PyTorch to SPIR-V, with a light runtime."""

from xpuc.api import Entry, compile, compile_training
from xpuc.format.artifact import Artifact
from xpuc.pipelines.diffusion import ImageGenerator, load_image_generator
from xpuc.pipelines.embedding import Embedder, load_embedder
from xpuc.pipelines.language import LanguageModel, load_language_model
from xpuc.pipelines.load import load_compiled
from xpuc.pipelines.speech import SpeechRecognizer, load_speech_recognizer
from xpuc.pipelines.training import TrainingModel
from xpuc.runtime.device_tensors import DeviceTensor
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.version import __version__

__all__ = [
    "Artifact",
    "CompiledModel",
    "DeviceTensor",
    "Embedder",
    "Entry",
    "ImageGenerator",
    "LanguageModel",
    "SpeechRecognizer",
    "TrainingModel",
    "XpucError",
    "__version__",
    "compile",
    "compile_training",
    "load_compiled",
    "load_embedder",
    "load_image_generator",
    "load_language_model",
    "load_speech_recognizer",
]
