"""What the loaders of several kinds of file share: their errors, and which operators need trust."""

from collections.abc import Iterable
from importlib.metadata import version

from xpuc.support.errors import XpucError
from xpuc.support.wording import command_line


def flags(flag: str, values: Iterable[object]) -> str:
    """As they are typed in a shell."""
    return command_line(word for value in values for word in (flag, str(value)))


def needs_trust(file: object, reason: str, otherwise: str = "") -> XpucError:
    hint = "add --trust (in Python, trust=True) if you trust the file's author"
    return XpucError(
        f"{file} {reason}, so loading it could run code", f"{hint}, or {otherwise}" if otherwise else hint
    )


def incompatible(file: object, reason: str) -> XpucError:
    return XpucError(
        f"{file} is from a PyTorch that is incompatible with {version('torch')}: {reason}",
        "save it again with this PyTorch, or save its state dict and give that with --model",
    )


def cut_short(file: object) -> XpucError:
    return XpucError(f"{file} is cut short or damaged", "download, copy or save it again")


_PURE_NAMESPACES = ("aten", "prim", "prims", "quantized", "quantized_decomposed")
_EFFECTS = {
    *("save", "from_file", "Print", "_print", "print", "PythonOp", "manual_seed"),
    *("rpc_async", "rpc_sync", "rpc_remote"),
}
_PURE_HIGHER_ORDER = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention", "out_dtype"),
    *("wrap", "wrap_with_set_grad_enabled", "wrap_with_autocast", "hints_wrapper", "invoke_subgraph"),
    *("auto_functionalized", "auto_functionalized_v2", "with_effects", "tag_activation_checkpoint"),
}
"""These only call the graphs and operators that they are given. Others run kernels, methods or functions."""


def has_effects(namespace: str, name: str) -> bool:
    """Whether it may reach beyond its tensors. Nothing is known of an extension's operators."""
    if namespace == "higher_order":
        return name not in _PURE_HIGHER_ORDER
    return namespace not in _PURE_NAMESPACES or name in _EFFECTS
