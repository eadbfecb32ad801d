"""An ONNX file as an ordinary module, whose `forward` runs the graph with PyTorch's operators.

`reader.py` reads the file, `graph.py` gives each node its rule from `operators/`, and `module.py` makes the
module. `values.py` has what flows between nodes.
"""

from xpuc.compiler.loading.onnx.module import OnnxModule, load_onnx

__all__ = ["OnnxModule", "load_onnx"]
