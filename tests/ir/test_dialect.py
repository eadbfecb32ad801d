"""The dialect's accessors, and the verifier that holds a module to it."""

import re
from pathlib import Path

import pytest
from torch_mlir import ir

import xpuc
from tests.helpers.filecheck import parse
from xpuc.format.manifest import Quantization
from xpuc.ir import dialect
from xpuc.ir.dialect import ValueAttributes
from xpuc.ir.functions import programs
from xpuc.ir.layout import Layout
from xpuc.ir.verifier import WELL_FORMED, InvalidModule


def module(argument="", result="", function="", op="", visibility="", name="xpuc.size", value='"n"'):
    return parse(f"""
    func.func {visibility} @f(%x: tensor<4xf32> {{{argument}}}) -> (tensor<4xf32> {{{result}}})
        attributes {{{function}}} {{
      %n = "{name}"() {{value = {value}}} : () -> index
      %y = math.exp %x {{{op}}} : tensor<4xf32>
      return %y : tensor<4xf32>
    }}""")


def test_attributes_come_back_from_text_with_their_types():
    written = ValueAttributes(
        weight="w",
        derived=0,
        shape=(("*", 2, "n"), 4),
        exact=True,
        quantization=Quantization(4, 1, 32, (8, 64), "w.scales", "float16"),
        layout=Layout((1, 0), 8, 1),
    )
    before = module()
    (function,) = programs(before)
    function.argument_attributes = [written]
    with before.context:
        function.commit()
        dialect.CHECKS.set(function.op, ((("+", "n", -1), "too short"),))
    after = parse(str(before))
    (function,) = programs(after)
    assert (function.argument_attributes, function.result_attributes) == ([written], [ValueAttributes()])
    assert dialect.CHECKS.of(function.op) == ((("+", "n", -1), "too short"),)
    assert dialect.BUFFERS.get(function.op, ()) == ()


def test_a_size_op_keeps_its_expression():
    holder = module()
    with holder.context, ir.Location.unknown(), programs(holder)[0].end:
        assert dialect.size_of(dialect.make_size_op(("//", "n", 2)).owner) == ("//", "n", 2)


@pytest.mark.parametrize(
    "parts",
    [
        {"argument": 'xpuc.input = "x", other.dialect', "result": 'xpuc.state = "s"'},
        {"visibility": "private", "function": "xpuc.domain = [4]", "op": 'xpuc.position = ["d0"]'},
    ],
)
def test_attributes_in_their_places_pass(parts):
    assert list(WELL_FORMED.violations(module(**parts))) == []


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"op": "xpuc.inlined"}, "the unknown attribute xpuc.inlined on math.exp"),
        ({"name": "xpuc.extent"}, "the unknown op xpuc.extent"),
        ({"argument": 'xpuc.wieght = "w"'}, "xpuc.wieght, which no argument of a program may have"),
        ({"result": 'xpuc.input = "x"'}, "xpuc.input, which no result of a program may have"),
        ({"argument": "xpuc.layout = {order = [0]}"}, "xpuc.layout, which no argument of a program"),
        ({"op": "xpuc.barrier"}, "xpuc.barrier on math.exp, though it belongs on func.call"),
        ({"op": "xpuc.position = [0]"}, "belongs on an op in a dispatch"),
        ({"function": "xpuc.domain = [4]"}, "xpuc.domain on a program, though it belongs on a dispatch"),
        ({"function": 'xpuc.wide_calls = ["a"]'}, "a wrong type for xpuc.wide_calls: Expected `int`"),
        ({"function": "xpuc.buffers = [f32]"}, "a wrong type for xpuc.buffers"),
        ({"argument": "xpuc.weight = 3"}, "a wrong type for an attribute of argument 0: .*xpuc.weight"),
        ({"value": "1.5"}, "a wrong type for the value of xpuc.size"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(InvalidModule, match=message):
        WELL_FORMED.check(module(**parts), "it has")


def test_no_other_module_spells_a_name_of_the_dialect():
    names = [dialect.SIZE, *dialect.ATTRIBUTES, *ValueAttributes.__struct_encode_fields__]
    spelled = re.compile(f"[\"']({'|'.join(map(re.escape, names))})[\"']")
    files = Path(xpuc.__file__).parent.rglob("*.py")
    assert [file.name for file in files if spelled.search(file.read_text())] == ["dialect.py"]
