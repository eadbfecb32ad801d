import pytest
from torch_mlir import ir

from tests.helpers.filecheck import parse
from xpuc.ir.origin import Origin, Refusal, origin_of, origins_of, refusal_error

ADD = Origin("aten.add", "/home/me/model.py", 41, "Block.forward", call=3)
SINE = Origin("aten.sin", 'C:\\my "models"\\rope é.py', 7, "angles", user_f64=True)
BARE = Origin("aten.copy_")


@pytest.mark.parametrize("origin", [ADD, SINE, BARE])
def test_an_origin_survives_printing_and_parsing(origin):
    module = parse("%0 = arith.constant 0 : i32")
    module.body.operations[0].operation.location = origin.location(module.context)
    again = parse(module.operation.get_asm(enable_debug_info=True))
    assert origin_of(again.body.operations[0]) == origin


def test_a_fused_location_has_each_origin_once():
    with ir.Context():
        inner = ir.Location.fused([SINE.location(), ADD.location()], ir.StringAttr.get("kernel"))
        fused = ir.Location.fused([ADD.location(), ir.Location.file("a.mlir", 1, 1), inner])
        assert origins_of(fused) == [ADD, SINE]
        assert origin_of(fused) == ADD


def test_other_locations_have_none():
    with ir.Context():
        for location in (ir.Location.unknown(), ir.Location.file("a.mlir", 1, 1), ir.Location.name("x")):
            assert origin_of(location) is None


def test_refusals_are_tallied_by_call():
    eigh = Origin("aten.linalg_eigh", "/src/model.py", 41, "Whiten.forward", call=1)
    unique = [Origin("aten.unique_dim", "heads.py", 88, "Head.decode", call=call) for call in (2, 3, 3)]
    other = Origin("aten.unique_dim", "heads.py", 90, "Head.decode", call=4)
    refusals = [Refusal(eigh), *(Refusal(origin, "why") for origin in unique), Refusal(other)]
    assert str(refusal_error(refusals, "cannot be compiled for dg2", "move them")).splitlines() == [
        "2 operators cannot be compiled for dg2",
        "  aten.linalg_eigh  1 use   model.py:41 in Whiten.forward",
        "  aten.unique_dim   3 uses  heads.py:88 in Head.decode (why)",
        "                            heads.py:90 in Head.decode",
        "hint: move them",
    ]


def test_a_long_list_of_lines_is_cut_short():
    error = refusal_error(Refusal(Origin("aten.rand", "model.py", line)) for line in range(1, 21))
    assert "20 uses" in error.message
    assert error.message.endswith("and 16 more lines")
