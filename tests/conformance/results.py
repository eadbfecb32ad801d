"""What became of each entry: a table for each sweep, which the next run is held to."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

_FOLDER = Path(__file__).with_name("results")


class Outcome(enum.Enum):
    PASS = "pass"
    CLOSER = "closer"
    """Eager's own rounding takes it out of tolerance: the result matches eager's for float64 inputs."""
    ROUNDING = "rounding"
    """For a node test of ONNX: it is out of that test's tolerance, by no more than its dtype rounds."""
    UNTESTED = "untested"
    """Eager PyTorch itself cannot run it on the CPU, or what it expects is random."""
    REFUSED = "refused"
    """By an `XpucError` that names the operator."""
    UNEXPORTED = "unexported"
    """`torch.export` cannot capture it, and an `XpucError` says so."""
    ERROR = "error"
    CRASH = "crash"
    WRONG = "wrong"

    @property
    def severity(self):
        return list(Outcome).index(self)

    @property
    def is_fault(self):
        return self.severity >= Outcome.ERROR.severity


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str = ""
    detail: str = field(default="", compare=False)
    """For whoever mends it. It is not recorded."""


def recorded(sweep):
    path = _FOLDER / f"{sweep}.tsv"
    rows = [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []
    return {name: Result(Outcome(outcome), *reason) for name, outcome, *reason in rows}


def record(sweep, name, result):
    results = recorded(sweep) | {name: result}
    rows = [f"{name}\t{each.outcome.value}\t{each.reason}".rstrip() for name, each in results.items()]
    _FOLDER.mkdir(exist_ok=True)
    (_FOLDER / f"{sweep}.tsv").write_text("\n".join(sorted(rows)) + "\n")
