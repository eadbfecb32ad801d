"""Seeded weights of each kind of coding, with their values worked out apart."""

import torch
from torch import nn

from xpuc.compiler.frontend.coded_weights import CodedWeight, attach

KINDS = {
    # The codes' dtype and bits, the group, and the parts besides the scales.
    "4 bits": (torch.int8, 4, 32, ""),
    "8 bits": (torch.int8, 8, 32, ""),
    "4 bits in blocks": (torch.uint8, 4, 32, "offsets block_scales block_offsets"),
    "6 bits in blocks": (torch.int8, 6, 16, "block_scales"),
    "2 bits in blocks": (torch.uint8, 2, 16, "offsets block_scales block_offsets"),
    "3 bits": (torch.int8, 3, 128, ""),
    "5 bits with offsets": (torch.uint8, 5, 32, "offsets"),
    "4 bits with zeros": (torch.uint8, 4, 128, "zeros"),
    "4 bits in short groups": (torch.uint8, 4, 16, "zeros"),
    "7 bits in odd groups": (torch.int8, 7, 9, ""),
    "8 bits a row": (torch.uint8, 8, None, "zeros"),
    "float8_e4m3fn": (torch.float8_e4m3fn, 8, 128, ""),
    "float8_e5m2": (torch.float8_e5m2, 8, None, ""),
}


def coded_weight(kind, rows, length):
    """A `CodedWeight`, and its values."""
    (dtype, bits, group, names), generator = KINDS[kind], torch.Generator().manual_seed(rows + length)

    def integers(low, high, sharing):
        return torch.randint(low, high, (rows, -(-length // (sharing or length))), generator=generator)

    def floats(sharing, size):
        return (integers(-2047, 2048, sharing) / 2048 * size).to(torch.float16 if sharing else torch.float32)

    if dtype.is_floating_point:
        codes = integers(0, 256, 1).byte().view(dtype).float().nan_to_num(0, 0, 0).clamp(-448, 448).to(dtype)
    else:
        codes = (integers(0, 2**bits, 1) - dtype.is_signed * 2 ** (bits - 1)).to(dtype)
    parts = {name: floats(256, 2**-bits / 64) for name in names.split() if name.startswith("block")}
    for name in ("scales", *{"offsets"}.intersection(names.split())):
        parts[name] = (
            integers(0, 64, group).to(torch.int8) if f"block_{name}" in parts else floats(group, 2**-bits)
        )
    if "zeros" in names:
        parts["zeros"] = integers(0, 2**bits, group).byte()

    def spread(name, default):
        sharing = 256 if name.startswith("block") else group or length
        return parts[name].float().repeat_interleave(sharing, 1)[:, :length] if name in parts else default

    values = (codes.float() - spread("zeros", 0)) * (spread("scales", 1) * spread("block_scales", 1))
    values += spread("offsets", 0) * spread("block_offsets", 1)
    return CodedWeight(codes, bits, group=group, block=256, **parts), values


class Layers(nn.ModuleList):
    """A linear layer of each kind, applied to each input."""

    def __init__(self, kinds, depth, columns):
        super().__init__(nn.Linear(depth, columns) for _ in kinds)
        for layer, kind in zip(self, kinds, strict=True):
            attach(layer, "weight", coded_weight(kind, columns, depth)[0])

    def forward(self, *inputs):
        return [layer(x) for x in inputs for layer in self]
