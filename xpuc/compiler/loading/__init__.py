"""From a model as people have it, in a file or on the hub, to what the front end takes."""

from xpuc.compiler.loading.load import load_model, with_inputs
from xpuc.compiler.loading.loaded import Loaded
from xpuc.compiler.loading.shape_syntax import parse_inputs

__all__ = ["Loaded", "load_model", "parse_inputs", "with_inputs"]
