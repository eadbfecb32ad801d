"""Takes what the front end imports through the rest of the compiler, and runs it on the CPU device."""

import copy
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import xpuc
from xpuc.compiler.frontend import Source, import_entries

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def import_model(model, args=None, kwargs=None, dynamic_shapes=None, progress=None):
    return import_entries({"main": Source(model, args, kwargs, dynamic_shapes)}, progress)


def load_imported(imported):
    # Importing is most of the time that a small model takes to compile, so it is not done again.
    with mock.patch("xpuc.compiler.pipeline.import_entries", return_value=imported):
        artifact = xpuc.compile(torch.nn.Identity(), targets=["cpu"])
    return xpuc.load_compiled(artifact, device="cpu")


def assert_imports(model, *args, kwargs=None, dynamic_shapes=None, also=()):
    """Import a module or a function, and compare with eager on `args` and on each tuple in `also`."""
    if not isinstance(model, torch.nn.Module):
        model, dynamic_shapes = Function(model), dynamic_shapes and {"args": tuple(dynamic_shapes)}
    imported = import_model(model, args, kwargs, dynamic_shapes)
    with load_imported(imported) as compiled:
        for call in [(args, kwargs or {}), *((other, {}) for other in also)]:
            pairs = zip(_results(compiled, call), _results(model, call), strict=True)
            for (path, got), (_, wanted) in pairs:
                tolerance = TOLERANCES.get(wanted.dtype, 0)
                message = f"{path}: {{}}".format
                torch.testing.assert_close(
                    got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=message
                )
    return imported


def _results(model, call):
    """The tensors that it returns, then its inputs as it leaves them, each with its path."""
    args, kwargs = copy.deepcopy(call)
    with torch.no_grad():
        leaves = pytree.tree_leaves_with_path((model(*args, **kwargs), args, kwargs))
    return [(pytree.keystr(path), torch.as_tensor(leaf)) for path, leaf in leaves if hasattr(leaf, "dtype")]
