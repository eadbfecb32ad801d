"""Telling a driver or an ocloc that is too old for Arc A's matrix unit, in each of Intel's numberings."""

import pytest

from xpuc.targets.intel_gpus import FAMILIES, family_of

DG2 = family_of(0x8086, 0x56A0)


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (["22.43.24595", "23.22.26516.18", "23.05.025593"], ["23.26.26690.22", "24.05.0", "26.27.039122"]),
        (["1.3.24595", "1.3.26689", "1.2.30000", "1.3.0"], ["1.3.26690", "1.3.39122", "1.4.12"]),
        (["30.0.101.1743", "31.0.101.4502", "27.20.100.9999"], ["31.0.101.4953", "32.0.101.6078"]),
        (["31.0.101.9999 (23.17)"], ["32.0.101.6078 (24.35)", "1.0.0.0 (25.5)"]),
        (["", "1.0.0", "unknown", "23"], []),
    ],
    ids=["Linux", "Level Zero", "Windows", "ocloc on Windows", "unreadable"],
)
def test_the_work_arounds_came_with_23_26(older, newer):
    assert [version for version in older if not DG2.xmx_problem("it", version)] == []
    assert [version for version in newer if DG2.xmx_problem("it", version)] == []


def test_no_other_family_needs_them():
    assert [family for family in FAMILIES if family.xmx_problem("it", "")] == [DG2]
