"""Rules enter their tables as their files are imported."""

import pytest

from xpuc.compiler.frontend.registering import registering


def test_a_second_rule_for_an_operator_is_an_error_and_the_first_stays():
    table = {}
    registering(table, ["sum", "prod"])(min)
    with pytest.raises(ValueError, match="prod has two rules"):
        registering(table, ["prod"])(max)
    assert table == {"sum": min, "prod": min}
