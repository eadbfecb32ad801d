"""`python -m benchmarks.zoo.spills [NAME...]` compiles for Arc A and Arc B, and fails if a kernel spills."""

import sys

import click

import xpuc
from benchmarks.timing import print_row
from benchmarks.zoo.models import ZOO, Writer

_TARGETS = ("dg2", "bmg")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ZOO)))
@click.option("--precision", "precisions", multiple=True, default=("fp16", "fp32"), show_default=True)
def main(names: tuple[str, ...], precisions: tuple[str, ...]) -> None:
    print_row("Model", "Precision", "Target", "Kernels", "Those that spill", header=True)
    has_spills = False
    for name in names or [name for name, each in ZOO.items() if each.is_installed]:
        model = ZOO[name].build(ZOO[name].source)
        given = {"tokenizer": model.tokenizer} if isinstance(model, Writer) else {"kwargs": model.inputs}
        for precision in precisions:
            artifact = xpuc.compile(model.module, targets=_TARGETS, precision=precision, **given)
            for variant in artifact.manifest.variants:
                if not all(each.native for each in variant.kernels):
                    sys.exit("There are no native binaries to look at: put a current ocloc on PATH.")
                spills = [
                    f"{each.name} ({each.schedule}): {nbytes} bytes"
                    for each in variant.kernels
                    if (nbytes := each.native.spill_bytes)
                ]
                print_row(name, precision, variant.target, len(variant.kernels), "; ".join(spills) or "none")
                has_spills |= bool(spills)
    sys.exit(has_spills)


main()
