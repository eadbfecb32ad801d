"""A slice of PyTorch's operator database runs against eager, and the harness reports what it finds."""

import os
import re
import signal
import subprocess
import sys

from tests.conformance import report
from tests.conformance.processes import in_processes
from tests.conformance.results import Outcome, Result
from tests.helpers.emulator import require_emulator
from tests.helpers.manual import ROOT

SWEEPS = ("float32", "float16", "bfloat16", "float64", "int64", "bool", "backward")
SLICE = 10


def test_a_seeded_slice_matches_eager_on_the_cpu_and_on_both_emulators():
    require_emulator()
    options = f"--slice {SLICE} --share {SLICE} --seed 0 --target cpu --target dg2 --target bmg --verbose"
    command = [sys.executable, "-m", "tests.conformance", *options.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = re.findall(rf"^(?:{'|'.join(SWEEPS)}) \S+: (\w+)", done.stdout, re.MULTILINE)
    assert len(outcomes) == SLICE and outcomes.count("pass") >= 0.8 * SLICE, done.stdout


def test_a_crash_counts_against_its_case_alone():
    def run(name):
        if name == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        return Result(Outcome.PASS)

    results = in_processes(run, [("before",), ("fatal",), ("after",)], jobs=1, share=3)
    assert [result.outcome for _, result in results] == [Outcome.PASS, Outcome.CRASH, Outcome.PASS]


def test_the_manual_was_regenerated_after_the_record_changed():
    """This runs no operator: only `make conformance` shows that the whole record is still true."""
    assert report.PAGE.read_text() == report.page_with_tables(SWEEPS)
