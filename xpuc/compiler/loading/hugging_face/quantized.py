"""GPTQ, AWQ, compressed-tensors and fp8 checkpoints, whose weights stay codes."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xpuc.compiler.frontend.coded_weights import CodedWeight
from xpuc.compiler.loading.hugging_face.activations import ReorderedInput, RoundedInput, prepare_input
from xpuc.compiler.loading.hugging_face.assembly import assemble
from xpuc.format.scaled_weights import is_float8, scale_of, scales_by_row
from xpuc.format.tensors import to_array, to_torch
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

Settings = Mapping[str, Any]
"""A checkpoint's `quantization_config`, or a part of it."""

_HINT = "compile the original model, with --quantize"
_MISFITS = (ValueError, LookupError, RuntimeError, TypeError, ArithmeticError, AttributeError, re.error)
"""What tensors of the wrong shapes, and settings of the wrong types, lead to."""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight columns lies."""
_OF_A_WEIGHT = re.compile(r"weight_(\w*scale\w*|zero_point|g_idx)|\w+_proj_scale\w*|SCB")
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|prob|[kvq]|kv)_scale(_ub)?|scale_input")
"""They only tell a GPU's fp8 kernels how to round, and cancel."""
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": (),
        "rotation": (),
        "adapter": (),
    },
    "awq": {"version": ("gemm",), "format": ("gemm",), "backend": ("autoawq", "auto"), "bits": (4,)},
    "compressed-tensors": {
        "format": (
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "mixed-precision",
        ),
        "kv_cache_scheme": (),
        "transform_config": (),
    },
    "fp8": {},
    "fbgemm_fp8": {},
}
"""For each method, the settings that change what its tensors mean, with the values that they may have."""


def check_method(settings: Settings, shown: object) -> None:
    """Before anything is downloaded."""
    if (method := str(settings.get("quant_method", ""))) not in _SUPPORTED:
        raise XpucError(
            f"{shown} is quantized with {method or 'an unnamed method'}, which xpuc cannot keep",
            f"{_HINT}, or take one in {', '.join(_SUPPORTED)}",
        )
    for key, values in _SUPPORTED[method].items():
        value = settings.get(key)
        if value and (value.lower() if isinstance(value, str) else value) not in values:
            raise XpucError(f"{shown} is {method} with {key}={value!r:.80}, which xpuc lacks", _HINT)


def stray_scales(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """Among the keys that the model has no place for, those without which its weights are wrong."""
    leaves = {
        name
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear | nn.Embedding) or not each._modules
    }

    def is_stray(layer: str, _: str, key: str) -> bool:
        # Not only a weight may have one: AWQ divides some activation functions by `scales`.
        scales_layer = "scale" in key and layer in leaves
        return bool(_OF_A_WEIGHT.fullmatch(key) or (scales_layer and not _OF_ACTIVATIONS.fullmatch(key)))

    return sorted(key for key in unexpected if is_stray(*key.rpartition(".")))


def load_quantized(
    model_class: Any, config: Any, settings: Settings, files: Mapping[str, Any], dtype: Any, shown: object
) -> tuple[Any, dict[str, Any]]:
    """As `assemble`. `files` has the checkpoint's tensors, which are read one layer at a time."""
    weights, inputs = read_layers(files, settings, shown)
    if dtype == "auto":
        dtype = config.dtype if config.dtype in (torch.float16, torch.bfloat16) else torch.float32
    model, report = assemble(model_class, config, weights, dtype, shown)
    for module in list(model.modules()):
        if (coded := getattr(module, "stored_weight", None)) is not None:
            _prepare_inputs(module, inputs[coded], shown)
    # GPTQ's first writers gave every layer a bias.
    unused = {key: weights[key] for key in report["unexpected_keys"] if key in weights}
    biases = [
        key
        for key, each in unused.items()
        if key.endswith(".bias") and each.any() and f"{key[:-4]}weight" not in unused
    ]
    if stray := stray_scales(model, report["unexpected_keys"]) + biases:
        raise XpucError(f"{shown} has tensors whose meaning xpuc does not know: {list_some(stray)}", _HINT)
    return model, report


def read_layers(
    files: Mapping[str, Any], settings: Settings, shown: object
) -> tuple[dict[str, Any], dict[CodedWeight, list[nn.Module]]]:
    """The tensors and the coded weights by name, and for each of these what its input goes through."""
    reader = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed}.get(
        settings["quant_method"], _fp8
    )
    left, weights, inputs = dict(files), dict[str, Any](), {}
    for prefix in dict.fromkeys(name.rpartition(".")[0] for name in files):
        layer = _Layer(prefix, left)
        try:
            coded = reader(layer, settings)
            if is_float8(left.get(f"{prefix}.weight")):
                raise ValueError("its float8 weight has no scale")
        except _MISFITS as error:
            raise XpucError(
                f"in {shown}, {prefix} is not stored as {settings['quant_method']} has it: {error}",
                "download the checkpoint again, or else " + _HINT,
            ) from error
        if coded and re.search(r"\.experts\.\d+\.", prefix):
            raise XpucError(f"{shown} has quantized experts, which xpuc keeps only from a GGUF file", _HINT)
        if coded:
            weights[f"{prefix}.weight"], inputs[coded] = coded, layer.inputs
    weights |= {name: to_torch(np.asarray(each)) for name, each in left.items()}
    return weights, inputs


def _prepare_inputs(module: nn.Module, steps: list[nn.Module], shown: object) -> None:
    if not (isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and not steps)):
        raise XpucError(
            f"{shown} has a quantized {type(module).__name__}, and xpuc keeps linear layers", _HINT
        )
    if steps:
        prepare_input(module, steps)


class _Layer:
    """The tensors of one module. Those that are taken leave the checkpoint."""

    def __init__(self, prefix: str, tensors: dict[str, Any]) -> None:
        self.prefix, self._tensors = prefix, tensors
        self.inputs: list[nn.Module] = []
        """What its input goes through first."""

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}.{key}" in self._tensors

    def take(self, key: str) -> Tensor:
        if key not in self:
            raise ValueError(f"it lacks {key}")
        tensor: Tensor = to_torch(np.asarray(self._tensors.pop(f"{self.prefix}.{key}")))
        if tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.isfinite().all():
            raise ValueError(f"its {key} has an infinity or a NaN")
        return tensor

    def take_scales(self, key: str) -> Tensor:
        scales = self.take(key)
        if not scales.is_floating_point():
            raise ValueError(f"its {key} is {scales.dtype}")
        return scales if scales.itemsize == 2 else scales.float()

    def grouped(self, codes: Tensor, key: str, group: int) -> Tensor:
        """With act-order, `key` has each column's group. The columns and the input are sorted by that."""
        if key not in self or ((groups := self.take(key).long()) < 0).all():
            return codes
        in_order, order = groups.sort(stable=True)
        if not torch.equal(in_order, torch.arange(codes.shape[1]) // group):
            raise ValueError(f"its {key} does not make groups of {group}")
        if torch.equal(in_order, groups):
            return codes
        self.inputs.append(ReorderedInput(order))
        return codes.index_select(1, order)


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, which is a stream of bits from the lowest on."""
    if (
        words.is_floating_point()
        or not 1 <= bits <= 8
        or not 0 <= words.shape[1] * words.itemsize * 8 - count * bits < 32
    ):
        raise ValueError(f"{words.dtype}{list(words.shape)} is not rows of {count} codes of {bits} bits")
    stream = words.contiguous().view(torch.uint8)
    octets = nn.functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = []
    for byte, shift in (divmod(place * bits, 8) for place in range(8)):
        code = octets[..., byte] >> shift
        codes.append(code | octets[..., byte + 1] << 8 - shift if shift + bits > 8 else code)
    return torch.stack(codes, -1).flatten(1)[:, :count] & (1 << bits) - 1


def _group_of(length: int, scales: Tensor, stated: object) -> int:
    """A layer may depart from the group that the settings state."""
    fits = isinstance(stated, int) and stated > 0 and -(-length // stated) == scales.shape[1]
    return stated if isinstance(stated, int) and fits else -(-length // scales.shape[1])


def _gptq(layer: _Layer, settings: Settings) -> CodedWeight | None:
    """Words run along the inputs in `qweight`, and along the outputs in `qzeros`."""
    if "qweight" not in layer:
        return None
    words, packed_zeros, scales = layer.take("qweight").T, layer.take("qzeros"), layer.take_scales("scales").T
    bits = packed_zeros[0].nbytes * 8 // len(scales)
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"its codes have {bits} bits")
    codes = _unpacked(words, bits, words[0].nbytes * 8 // bits)
    zeros = _gptq_zeros(packed_zeros, bits, len(scales), settings).T
    group = _group_of(codes.shape[1], scales, settings.get("group_size"))
    if settings.get("desc_act") and "g_idx" not in layer and scales.shape[1] > 1:
        raise ValueError("it lacks g_idx")
    return CodedWeight(layer.grouped(codes, "g_idx", group), bits, scales, group, zeros=zeros)


def _gptq_zeros(words: Tensor, bits: int, count: int, settings: Settings) -> Tensor:
    """The first version of the format stores each less one."""
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        return _unpacked(words, bits, count)
    if bits != 3:
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 8 * words.itemsize, bits))
        return _unpacked(words + ones, bits, count)
    zeros = _unpacked(words, bits, count) + 1 & 7
    # Its earlier releases subtracted other numbers from these words. Only symmetric zeros show which it was.
    if "gptqmodel" in str(settings.get("meta")) and (zeros != 4).any():
        raise XpucError(
            "the checkpoint has zeros of 3 bits, which releases of GPTQModel store in different ways",
            f"have the release that wrote it save it as gptq_v2, or else {_HINT}",
        )
    return zeros


def _awq(layer: _Layer, settings: Settings) -> CodedWeight | None:
    """Words run along the outputs."""
    if "qweight" not in layer:
        return None
    scales = layer.take_scales("scales").T
    codes, zeros = (
        _unpacked(layer.take(key), 4, len(scales)).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for key in ("qweight", "qzeros")
    )
    group = _group_of(codes.shape[1], scales, settings.get("group_size"))
    return CodedWeight(codes, 4, scales, group, zeros=zeros)


def _fp8(layer: _Layer, settings: Settings) -> CodedWeight | None:
    if "weight" not in layer or not (key := scale_of("weight", layer)):
        return None
    codes = layer.take("weight")
    scales, group = _by_row(layer.take_scales(key), codes, settings.get("weight_block_size"))
    if codes.dtype == torch.uint8:
        raise ValueError("its codes are uint8")
    return CodedWeight(codes, 8, scales, group)


def _by_row(shared: Tensor, codes: Tensor, block: Any) -> tuple[Tensor, int]:
    rows, group = scales_by_row(to_array(shared, "scales"), codes.shape, block)
    return to_torch(rows), group


def _compressed(layer: _Layer, settings: Settings) -> CodedWeight | None:
    """compressed-tensors packs a signed code as itself plus half of its range, and a zero likewise."""
    if "weight_scale" not in layer:
        return None
    scheme, is_packed = _scheme_of(layer.prefix, settings), "weight_packed" in layer
    weights = scheme["weights"]
    bits, kind = weights["num_bits"], weights.get("type", "int")
    if (kind != "int" and (kind, bits) != ("float", 8)) or scheme.get("output_activations"):
        what = "its results" if scheme.get("output_activations") else f"its weight to {kind}{bits}"
        raise XpucError(f"the layer {layer.prefix} rounds {what}, which xpuc lacks", _HINT)
    if is_packed:
        _, length = layer.take("weight_shape").tolist()
        codes = _unpacked(layer.take("weight_packed"), bits, length)
    else:
        codes = layer.take("weight")
    block = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0))
    spread: Callable[[Tensor], tuple[Tensor, int]] = partial(_by_row, codes=codes, block=block)
    (scales, group), zeros = spread(layer.take_scales("weight_scale")), None
    if "weight_zero_point" in layer:
        zeros = layer.take("weight_zero_point")
        if is_packed and zeros.dtype == torch.int32:
            zeros = _unpacked(zeros.T, bits, len(codes)).T.int() - 2 ** (bits - 1)
        zeros = spread(zeros.float().int())[0]
    elif not weights.get("symmetric", True):
        raise ValueError("it lacks weight_zero_point")
    if is_packed:
        zeros = (torch.zeros((), dtype=torch.int32) if zeros is None else zeros) + 2 ** (bits - 1)
    if rounding := scheme.get("input_activations"):
        given = {
            key: layer.take(f"input_{key}").float()
            for key in ("scale", "zero_point")
            if f"input_{key}" in layer
        }
        layer.inputs.append(RoundedInput(rounding, **given))
    return CodedWeight(layer.grouped(codes, "weight_g_idx", group), bits, scales, group, zeros=zeros)


def _scheme_of(name: str, settings: Settings) -> Settings:
    """A target is a layer's name, a pattern for that, or else the name of its class."""
    schemes = {target: each for each in settings["config_groups"].values() for target in each["targets"]}
    patterns = [each for each in sorted(schemes) if each.startswith("re:") and _matches(each[3:], name)]
    classes = ["Embedding"] * ("embed" in name.rpartition(".")[2]) + ["Linear"]
    for target in name, *patterns, *classes:
        if target in schemes:
            scheme: Settings = schemes[target]
            return scheme
    raise ValueError("no group of quantization_config has it as a target")


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the target {'re:' + pattern!r} is no regular expression: {error}") from None
