"""Run PyTorch's OpInfo database against eager, and compare what becomes of each entry with the record."""

import argparse
import dataclasses
import fnmatch
import functools
import os
import random
import sys
import warnings

from tests.conformance import report, results
from tests.conformance.case import run_case
from tests.conformance.processes import in_processes, warm_up
from tests.conformance.sweeps import SWEEPS
from tests.helpers import level_zero


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], metavar="ENTRY", help="a name, or a pattern such as 'fft.*'")
    add("--sweep", action="append", choices=SWEEPS, help="only this one; may be repeated")
    outcomes = [*(outcome.value for outcome in results.Outcome), "new"]
    add("--recorded-as", action="append", choices=outcomes, help="only such entries; may be repeated")
    add("--slice", type=int, metavar="N", help="only N cases, drawn with --seed")
    add("--seed", type=int, default=0)
    add("--samples", type=int, metavar="N", help="instead of the sweep's own cap")
    add("--target", action="append", help="instead of cpu; may be repeated. dg2 and bmg run on the emulator")
    add("--jobs", type=int, default=1)
    add("--share", type=int, default=1, metavar="N", help="give each process N cases, which is faster")
    add(
        "--record", action="store_true", help="write the outcomes down instead of expecting the recorded ones"
    )
    add("--verbose", action="store_true", help="print every outcome, with its details")
    return parser.parse_args()


def chosen_cases(options):
    cases = []
    for sweep in map(SWEEPS.get, options.sweep or SWEEPS):
        known = {name: result.outcome.value for name, result in results.recorded(sweep.name).items()}
        capped = dataclasses.replace(sweep, cap=options.samples or sweep.cap)
        for name in sweep.entries():
            wanted = not options.recorded_as or known.get(name, "new") in options.recorded_as
            if wanted and any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns):
                cases.append((capped, name))
    return (
        random.Random(options.seed).sample(cases, min(options.slice, len(cases))) if options.slice else cases
    )


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore")
    level_zero.activate()
    cases, surprises = chosen_cases(options), 0
    targets = options.target or ["cpu"]
    warm_up(targets)
    run = functools.partial(run_case, targets=targets)
    for (sweep, name), result in in_processes(run, cases, options.jobs, options.share):
        expected = results.recorded(sweep.name).get(name)
        changed = expected is None or expected.outcome is not result.outcome
        surprises += result.outcome.is_fault or (changed and not options.record)
        if changed or result.outcome.is_fault or options.verbose:
            before = f" (recorded as {expected.outcome.value})" if expected and changed else ""
            print(
                f"{sweep.name} {name}: {result.outcome.value} {result.reason}".rstrip() + before, flush=True
            )
        if result.detail and (result.outcome.is_fault or options.verbose):
            print("    " + result.detail.strip().replace("\n", "\n    "), flush=True)
        if options.record:
            results.record(sweep.name, name, result)
    if options.record:
        report.PAGE.write_text(report.page_with_tables(SWEEPS))
    times = os.times()
    print(f"{len(cases)} cases, {surprises} unexpected, {sum(times[:4]):.0f} s of CPU time")
    return bool(surprises or not cases)


if __name__ == "__main__":
    sys.exit(main())
