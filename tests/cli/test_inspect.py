import json
from dataclasses import replace
from pathlib import Path

from tests.runtime.models import affine, dynamic_echo, echo, vector, with_variants
from xpuc.format.manifest import Native, Symbol

AFFINE = """\
made by    xpuc 0
options    none
signature  (x: float32[4]) -> float32[4]
weights    4 tensors, 52 B

target     launches  kernels  weights on device  temporaries  needs
intel-gpu  1         3        16 B               32 B         Kernel SPIR-V

intel-gpu
  kernel  launches  group  local memory  schedule        operators
  copy    0         64     1.0 KiB       elementwise 64
  add     1         64     1.0 KiB       elementwise 64
  gather  0         64     1.0 KiB       elementwise 64
"""

NATIVE = """
dg2: native binaries for 2 kernels, 1 with spills
dg2: ocloc crashed

dg2
  kernel  launches  group  local memory  SIMD  spills   schedule        operators
  copy    0         64     1.0 KiB       32    0 B      elementwise 64
  add     1         64     2.0 KiB       8     4.0 KiB  elementwise 64
  gather  0         64     1.0 KiB       -     -        elementwise 64
"""


def test_the_text(cli):
    affine().save("model.xpu")
    assert cli("inspect model.xpu").stdout == AFFINE


def test_the_json_takes_symbols_at_their_upper_bounds(cli):
    echo(vector("x", "n"), symbols=(Symbol("n", 1, 100),)).save("model.xpu")
    summary = json.loads(cli("inspect model.xpu --json").stdout)
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n"]}]
    (variant,) = summary["variants"]
    assert (variant["target"], variant["launches"], variant["memory"]["arena_bytes"]) == ("intel-gpu", 1, 800)


def test_native_binaries_add_what_the_gpus_compiler_said(cli):
    artifact = affine()
    artifact = replace(artifact, modules={**artifact.modules, "dg2/all.zebin": b"\x7fELF"})
    copy, add, gather = artifact.manifest.variants[0].kernels
    copy = replace(copy, native=Native("dg2/all.zebin", "copy", "acm-g10", 32, 1024, 0))
    add = replace(add, native=Native("dg2/all.zebin", "add", "acm-g10", 8, 2048, 4096))
    variant = {"target": "dg2", "kernels": (copy, add, gather), "notes": ("ocloc crashed",)}
    with_variants(artifact, variant).save("model.xpu")
    assert cli("inspect model.xpu").stdout.endswith(NATIVE)
    (summary,) = json.loads(cli("inspect model.xpu --json").stdout)["variants"]
    _, built, left_out = (kernel["native"] for kernel in summary["kernels"])
    assert (built["simd_width"], built["local_memory"], built["spill_bytes"]) == (8, 2048, 4096)
    assert (left_out, summary["notes"]) == (None, ["ocloc crashed"])


def test_a_skipped_variant_is_named(cli):
    with_variants(affine(), {}, {"target": "later", "features": ("float8",)}).save("model.xpu")
    assert "later: skipped, as it needs the feature 'float8'" in cli("inspect model.xpu").stdout
    assert list(json.loads(cli("inspect model.xpu --json").stdout)["skipped"]) == ["later"]


def test_memory_without_a_bound_is_called_so(cli):
    dynamic_echo().save("model.xpu")
    assert "0 B or more" in cli("inspect model.xpu").stdout


def test_a_program_can_be_inspected_without_its_weights(cli):
    affine().save("model.xpu", external_weights=True)
    Path("model.xpu.safetensors").unlink()
    assert "model.xpu.safetensors" in cli("inspect model.xpu").stdout


def test_weights_that_loading_refuses_are_refused(cli):
    artifact = affine()
    artifact.save("model.xpu", external_weights=True)
    others = {name: each + 1 for name, each in artifact.weights.items()}
    replace(artifact, weights=others).save("other.xpu", external_weights=True)
    Path("other.xpu.safetensors").replace("model.xpu.safetensors")
    assert "holds other weights" in cli("inspect model.xpu", status=1).stderr


def test_the_json_keeps_what_the_first_release_printed(cli):
    """Keys may be added, at any depth."""

    def keeps(new, old):
        if isinstance(old, dict):
            return all(key in new and keeps(new[key], item) for key, item in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(keeps, new, old))
        return new == old

    here = Path(__file__).parent
    released = here.parent / "released" / "0.1.0"
    for name, printed in json.loads((here / "inspected_by_0.1.0.json").read_text()).items():
        assert keeps(json.loads(cli(["inspect", str(released / name), "--json"]).stdout), printed), name
