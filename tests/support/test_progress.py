import os
import select
import subprocess
import sys
import threading

import pytest

from xpuc.support import progress
from xpuc.support.progress import (
    add_kernels,
    building_kernels,
    counting,
    expect_kernels,
    hiding,
    showing,
    stage,
)

ERASE_LINE = "\x1b[2K"


class Terminal:
    def __init__(self, screen, stream):
        self.screen, self.stream, self.text = screen, stream, ""

    def read(self, seconds=0):
        is_ready = bool(select.select([self.screen], [], [], seconds)[0])
        self.text += os.read(self.screen, 2**16).decode() if is_ready else ""
        return is_ready

    def wait_for(self, words):
        while words not in self.text:
            assert self.read(60), self.text

    def all_shown(self):
        print("<end>", file=self.stream, flush=True)
        self.wait_for("<end>")
        return self.text.partition("<end>")[0]


@pytest.fixture
def open_terminal(monkeypatch):
    """Called in the test, since pytest sets standard error anew after the fixtures."""
    screen, other_end = os.openpty()
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    with open(other_end, "w", buffering=1) as stream, monkeypatch.context() as patch:

        def attach():
            patch.setattr(sys, "stderr", stream)
            return Terminal(screen, stream)

        yield attach
    os.close(screen)


def test_off_a_terminal_a_command_prints_each_stage_as_it_starts(capsys):
    with showing(is_command=True), showing():
        stage("read")
        assert capsys.readouterr().err.endswith(" s] read\n")
        with building_kernels(2):
            add_kernels(2)
    assert capsys.readouterr().err.endswith(" s] build, 0 of 2 kernels\n")


def test_off_a_terminal_a_count_is_printed_now_and_then(capsys, monkeypatch):
    with showing(is_command=True), counting("embed", 8, "text") as advance:
        advance(1)
        monkeypatch.setattr(progress, "_REPRINT_SECONDS", 0)
        advance(2)
    lines = [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["embed, 0 of 8 texts", "embed, 3 of 8 texts"]


def test_progress_can_be_hidden(capsys):
    with hiding(), showing(is_command=True), building_kernels(2):
        stage("read")
    assert capsys.readouterr().err == ""


def test_off_a_terminal_a_library_call_prints_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with showing(), building_kernels(2):
        stage("read")
        add_kernels()
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_the_running_stage_and_is_left_clean(open_terminal):
    terminal, threads = open_terminal(), threading.active_count()
    with pytest.raises(KeyboardInterrupt), showing(is_command=True):
        stage("generate [cpu]")
        add_kernels(3)
        terminal.wait_for(" s] generate [cpu], 3 kernels")
        print("a [bold]warning :smile:", file=sys.stderr)
        terminal.wait_for(f"{ERASE_LINE}a [bold]warning :smile:\r\n")
        with building_kernels(2):
            add_kernels()
            terminal.wait_for("build, 1 of 2 kernels")
        expect_kernels(5)
        terminal.wait_for("generate [cpu], 3 of 5 kernels")
        raise KeyboardInterrupt
    assert terminal.all_shown().endswith(ERASE_LINE)
    assert sys.stderr is terminal.stream and threading.active_count() == threads


def test_a_library_call_shows_only_once_it_has_taken_a_while(open_terminal, monkeypatch):
    terminal = open_terminal()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    with building_kernels(4):
        add_kernels()
    assert terminal.all_shown() == ""

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with building_kernels(4):
        terminal.wait_for("build, 0 of 4 kernels")
        assert sys.stderr is terminal.stream


def test_a_process_may_have_no_standard_error_and_does_not_import_rich():
    code = (
        "import sys, xpuc.cli; from xpuc.support.progress import building_kernels; sys.stderr = None\n"
        "with building_kernels(1): print('rich' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
