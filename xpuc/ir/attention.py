"""A typed view of `tm_tensor.attention`: `softmax(query @ key.T * scale + bias) @ value`, in f32.

Its scores are no tensor, so nothing has to store or even count them. All operands have the same batch axes.
A row in which every score is -inf gives zeros.
"""

from torch_mlir import ir

from xpuc.ir.ops import data_of

ATTENTION = "tm_tensor.attention"


class Attention:
    """Its loops are the axes of its result."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.inputs: list[ir.Value] = list(op.operands)[:-1]
        self.query, self.key, self.value = self.factors = self.inputs[:3]
        self.bias = self.inputs[3] if self.inputs[3:] else None
        self.scale: float = data_of(op, "xpuc.scale", 1.0)
        self.is_causal = "xpuc.causal" in op.attributes
        """Whether a row sees only the keys up to its own number."""
