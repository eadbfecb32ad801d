"""Compile a model, run it through every driver, and hold the results to eager PyTorch's.

assert_matches_eager(lambda a, b: (a @ b).relu(), torch.randn(4, 8), torch.randn(8, 3), launches=1)
"""

import copy
import functools
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import xpuc
from tests.helpers import wine
from tests.helpers.emulator import EMULATED, require_emulator
from tests.helpers.level_zero import require_test_driver
from tests.helpers.tools import require
from tests.helpers.vulkan import require_vulkan
from xpuc.targets.profiles import find_target

TARGETS = ("cpu", "intel-gpu", "vulkan")
"""One for each driver: OpenCL, Level Zero and Vulkan."""

_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_PRECISION_TOLERANCES = {"fp16": 4e-3, "bf16": 3e-2}
_TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"
_valid_modules = set()


def assert_matches_eager(
    model, *inputs, targets=TARGETS, further_inputs=(), launches=None, tolerance=None, **options
):
    """Call a module or a function twice with `inputs`, then once with each tuple of `further_inputs`.

    `options` go to `xpuc.compile`; `dynamic_shapes` has an entry for each input. `launches` is how many a
    call must take. A float may be off by `tolerance` times its own size plus the mean size in its tensor; the
    default suits its dtype. Neither the model nor the inputs are changed. Returns the artifact.
    """
    artifact = compile_checked(model, *inputs, targets=targets, **options)
    calls = [inputs, inputs, *further_inputs]
    reference = copy.deepcopy(model)
    with torch.no_grad():
        expected = [_call(reference, arguments) for arguments in calls]
    least = _PRECISION_TOLERANCES.get(options.get("precision"), 0)
    for variant in artifact.manifest.variants:
        count = len(variant.programs["main"].launches)
        assert launches in (None, count), f"{variant.target} takes {count} launches, not {launches}"
        with load(artifact, variant.target) as run:
            for number, (arguments, wanted) in enumerate(zip(calls, expected, strict=True)):
                for part, actual in _call(run, arguments).items():
                    where = f"{variant.target}, call {number}, {part}"
                    assert_same(actual, wanted[part], where, tolerance, least)
    return artifact


def compile_checked(model, *inputs, targets=TARGETS, **options):
    """The artifact of a module or a function, once `spirv-val` has passed all of its kernels."""
    if not isinstance(model, torch.nn.Module):
        model = _Function(model)
        if options.get("dynamic_shapes") is not None:
            options["dynamic_shapes"] = (tuple(options["dynamic_shapes"]),)
    artifact = xpuc.compile(copy.deepcopy(model), _clone(inputs), targets=list(targets), **options)
    assert_valid(artifact)
    return artifact


def assert_valid(artifact):
    for variant in artifact.manifest.variants:
        for kernel in variant.kernels:
            _validate(kernel.module, bytes(artifact.modules[kernel.module]), variant.flavour)


def load(artifact, target):
    """One variant, on the device that stands in for its target."""
    profile = find_target(target)
    if profile.flavour == "shader":
        _require_vulkan()
        device = "vulkan"
    elif target in EMULATED:
        require_emulator()
        device = f"emulator:{target}"
    elif profile.family == "gpu":
        require_test_driver()
        device = "level_zero"
    else:
        device = "cpu"
    return xpuc.load_compiled(artifact, device=device, target=target)


def assert_same(actual, expected, where="result", tolerance=None, least_tolerance=0):
    """Finite floats must be close. All else must be equal, structure and dtypes included."""
    if isinstance(expected, torch.Tensor):
        if not isinstance(actual, torch.Tensor):
            actual = torch.from_numpy(actual)
        if expected.is_complex():
            assert actual.dtype == expected.dtype, f"{where}: {actual.dtype} is not {expected.dtype}"
            actual, expected = (torch.view_as_real(each.resolve_conj()) for each in (actual, expected))
        if tolerance is None:
            tolerance = max(_TOLERANCES.get(expected.dtype, 0), least_tolerance)
        _assert_close(actual, expected, where, tolerance)
    elif isinstance(expected, Mapping):
        assert isinstance(actual, dict) and list(actual) == list(expected), f"{where}: the keys differ"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]", tolerance, least_tolerance)
    elif isinstance(expected, tuple | list):
        kind = list if isinstance(expected, list) else tuple
        assert isinstance(actual, kind) and len(actual) == len(expected), f"{where}: the structure differs"
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{place}]", tolerance, least_tolerance)
    elif isinstance(expected, float):
        assert isinstance(actual, float), f"{where}: {actual!r} is no float"
        assert_same(torch.tensor(actual), torch.tensor(expected), where, tolerance, least_tolerance)
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def _assert_close(actual, expected, where, tolerance):
    relative = absolute = 0
    if expected.is_floating_point():
        finite = expected[expected.isfinite()].double().abs()
        relative, absolute = tolerance, tolerance * float(finite.mean()) if finite.numel() else 0
    torch.testing.assert_close(
        actual, expected, rtol=relative, atol=absolute, equal_nan=True, msg=lambda text: f"{where}: {text}"
    )


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _call(model, inputs):
    inputs = _clone(inputs)
    # A result may be a view of state, which the next call would change.
    return {"result": _clone(model(*inputs)), "inputs": inputs}


def _clone(tree):
    return pytree.tree_map_only(torch.Tensor, _clone_with_strides, tree)


def _clone_with_strides(tensor):
    return copy.deepcopy(tensor.detach())


_require_vulkan = functools.cache(require_vulkan)


def _validate(name, spirv, flavour):
    if spirv not in _valid_modules:
        environment = "vulkan1.2" if flavour == "shader" else f"spv1.{spirv[5]}"
        if sys.platform == "win32":
            return wine.run_on_linux([_TOOLS / "spirv-val", "--target-env", environment, "-"], stdin=spirv)
        # Debian's is too old for cooperative matrices.
        program = shutil.which("spirv-val", path=_TOOLS) or shutil.which("spirv-val")
        require(program is not None, "spirv-val")
        done = subprocess.run([program, "--target-env", environment, "-"], input=spirv, capture_output=True)
        assert done.returncode == 0, f"{name}: {done.stderr.decode()}{done.stdout.decode()}"
        _valid_modules.add(spirv)
