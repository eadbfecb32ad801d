"""The table of matrix instructions."""

from itertools import product

import pytest

from xpuc.targets.matrices import fma
from xpuc.targets.profiles import TARGETS

LAID_OUT = {each for target in TARGETS.values() for each in target.matrices if each.layouts} | {fma(), fma(8)}


def index(bits, item, element):
    numbers = {"w": item, "e": element}
    return sum((numbers[bit[0]] >> int(bit[1:]) & 1) << place for place, bit in enumerate(bits.split()))


@pytest.mark.parametrize(
    "instruction", sorted(LAID_OUT, key=str), ids=lambda each: f"{each.kind} {each.right} {each.width}"
)
def test_the_registers_hold_every_element_of_each_matrix(instruction):
    for each in instruction, instruction.transposed():
        m, n, k = each.shape
        for layout, shape in zip(each.layouts, [(m, k), (n, k), (m, n)], strict=True):
            held = product(range(each.width), range(layout.elements))
            places = {(index(layout.row, *at), index(layout.column, *at)) for at in held}
            assert places == set(product(*map(range, shape)))
    assert instruction.transposed().transposed() == instruction


def test_only_arc_a_multiplies_halves_in_pairs():
    assert {each.right for each in TARGETS["dg2"].matrices if each.in_pairs} == {"f16", "bf16"}
    assert not any(each.in_pairs for each in TARGETS["bmg"].matrices)
