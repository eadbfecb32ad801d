"""`xpuc targets`"""

import click

from xpuc.cli.common import Command
from xpuc.support.wording import format_table
from xpuc.targets.intel_gpus import FAMILIES
from xpuc.targets.profiles import DEFAULT_TARGETS, TARGETS, Target, find_target


@click.command("targets", cls=Command)
@click.argument("name", required=False)
def targets_command(name: str | None) -> None:
    """List the targets, or show the one that NAME stands for.

    NAME is a target, or an Intel GPU's code name, product name or PCI id: dg2, a770, "Arc B580", 0x56a0.
    """
    targets = list(TARGETS.values()) if name is None else [find_target(name)]
    heading = ["target", "default", "fp64", "matrix", "sub-group", "work-group", "local", "for"]
    click.echo(format_table([heading, *map(_row, targets)]))
    for family in FAMILIES:
        if name is not None and family.name == targets[0].name:
            products = [
                [product or "without a name", " ".join(f"{each:#06x}" for each in ids)]
                for product, ids in family.products.items()
            ]
            click.echo("\n" + format_table([["product", "PCI ids"], *products]))


def _row(target: Target) -> list[object]:
    return [
        target.name,
        "yes" if target.name in DEFAULT_TARGETS else "-",
        "yes" if target.fp64 else "-",
        "x".join(map(str, target.matrix)) if target.matrix else "-",
        target.subgroup_size or "-",
        target.max_group_size,
        f"{target.local_memory // 2**10} KiB",
        target.description,
    ]
