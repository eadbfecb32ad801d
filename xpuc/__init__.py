"""An ahead-of-time compiler from PyTorch to SPIR-V, with a light runtime."""

from xpuc.api import Entry, compile, compile_training
from xpuc.format.artifact import Artifact
from xpuc.pipelines.language import LanguageModel, load_language_model
from xpuc.pipelines.load import load_compiled
from xpuc.pipelines.training import TrainingModel
from xpuc.runtime.device_tensors import DeviceTensor
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.version import __version__

__all__ = [
    "Artifact",
    "CompiledModel",
    "DeviceTensor",
    "Entry",
    "LanguageModel",
    "TrainingModel",
    "XpucError",
    "__version__",
    "compile",
    "compile_training",
    "load_compiled",
    "load_language_model",
]
