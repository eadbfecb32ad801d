from xpuc.targets.profiles import TARGETS


def test_every_target_is_listed(cli):
    rows = {line.split()[0]: line.split()[1:] for line in cli("targets").stdout.splitlines()[1:]}
    assert list(rows) == list(TARGETS)
    assert rows["dg2"][:7] == ["yes", "-", "8x8x16", "8", "1024", "64", "KiB"]


def test_a_name_shows_its_target_and_that_familys_products(cli):
    lines = [line.split() for line in cli("targets b580").stdout.splitlines()]
    assert lines[1][0] == "bmg" and ["Arc", "B570", "0xe20c"] in lines
    assert "unknown target 'h100'" in cli("targets h100", status=1).stderr
