"""From a PyTorch model to linalg on tensors, with the weights as arguments."""

from xpuc.compiler.frontend.capture.export import Source
from xpuc.compiler.frontend.entries import calling, import_entries
from xpuc.compiler.frontend.model import ImportedModel

__all__ = ["ImportedModel", "Source", "calling", "import_entries"]
