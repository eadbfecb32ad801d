"""The table of Intel's GPUs, and the names that lead to a target."""

import pytest

from xpuc import XpucError
from xpuc.targets.intel_gpus import FAMILIES, family_of, product_name
from xpuc.targets.profiles import TARGETS, find_target


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("dg2", ["DG2", "a770", "Arc A770", "arc-a770", "Intel(R) Arc(TM) A770 Graphics", "A770M", "a40"]),
        ("dg2", ["0x56a0", "56A0", "8086:5690", "Flex 170", "flex170", "alchemist"]),
        ("bmg", ["b580", "Arc Pro B60", "e20b", "battlemage", "b65", "Intel(R) Arc(TM) Pro B70 Graphics"]),
        ("tgl", ["tgllp", "9a49", "tiger-lake"]),
        ("adl", ["adl-p", "adlp", "0x4626", "UHD 770"]),
        ("dg1", ["Iris Xe MAX"]),
        ("mtl", ["Meteor Lake", "mtl-h", "7d55"]),
        ("arl", ["arl-s", "7d67"]),
        ("arl-h", ["Arrow Lake H", "7d51"]),
        ("lnl", ["lunar_lake", "lnl-m", "Arc 140V"]),
        ("ptl", ["b080", "b390"]),
        ("wcl", ["Wildcat Lake", "fd80"]),
        ("nvl", ["Nova Lake", "nvl-s", "nvl-h", "d745"]),
        ("nvl-p", ["Nova Lake P", "d74a", "d75f"]),
        ("cri", ["Crescent Island", "674c"]),
        ("pvc", ["Max 1550", "0x0bd5", "0xbd5"]),
        ("intel-gpu", ["Iris Xe", "UHD Graphics"]),
    ],
)
def test_a_target_goes_by_many_names(target, names):
    assert [find_target(name).name for name in names] == [target] * len(names)


@pytest.mark.parametrize("name", ["", "arc", "intel", "a771", "0xffff", "rtx 4090", 0x56A0, None])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(XpucError, match=r"(?s)unknown target.*xpuc targets"):
        find_target(name)


def test_every_id_leads_to_its_family_and_every_product_to_a_target_that_runs_on_it():
    for family in FAMILIES:
        for product, ids in family.products.items():
            assert {find_target(f"{each:#06x}").name for each in ids} == {family.name}
            if product not in ("", "Arc Graphics"):
                assert find_target(product).name in (family.name, "intel-gpu")


def test_the_portable_profile_asks_no_more_than_any_family_has():
    portable = TARGETS["intel-gpu"]
    for target in (TARGETS[family.name] for family in FAMILIES):
        assert portable.max_group_size <= target.max_group_size
        assert portable.local_memory <= target.local_memory
        assert target.matrix == (target.subgroup_size and (8, target.subgroup_size, 16))


@pytest.mark.parametrize(
    ("vendor", "device", "reported", "name"),
    [
        (0x8086, 0x56A0, "Intel(R) Graphics [0x56a0]", "Intel Arc A770"),
        (0x8086, 0x4626, "Intel(R) Graphics [0x4626]", "Intel UHD Graphics"),
        (0x8086, 0xE223, "Intel(R) Graphics [0xe223]", "Intel Arc Pro B70"),
        (0x8086, 0xFFFE, "Intel(R) Arc(TM) C990", "Intel Arc C990"),
        (0x1002, 0x56A0, "Radeon", "Radeon"),
    ],
)
def test_a_device_is_called_by_its_product_name(vendor, device, reported, name):
    assert product_name(vendor, device, reported) == name


def test_the_one_max_without_xmx_is_not_of_that_family():
    assert family_of(0x8086, 0x0BD4) is None
