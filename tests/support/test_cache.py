import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from xpuc.support import cache
from xpuc.support.cache import CacheEntry, cache_folder

pytestmark = pytest.mark.usefixtures("empty_cache")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_an_entry_is_found_by_all_of_its_inputs(empty_cache):
    CacheEntry("driver", 1, b"module").write(b"binary")
    assert CacheEntry("driver", 1, b"module").read() == b"binary"
    for inputs in [("driver", 2, b"module"), ("driver", 1, b"mod", b"ule"), ("driver", 1)]:
        assert CacheEntry(*inputs).read() is None
    assert empty_cache.stat().st_mode & 0o077 == 0 or sys.platform == "win32"


def test_every_damaged_byte_and_every_cut_is_a_miss(empty_cache):
    entry = CacheEntry("a")
    entry.write(b"binary")
    [path] = files_in(empty_cache)
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert entry.read() is None
    entry.write(b"binary")
    assert entry.read() == b"binary"


def test_an_entry_under_the_name_of_another_is_a_miss(empty_cache):
    CacheEntry("a").write(b"first")
    CacheEntry("b").write(b"second")
    one, other = files_in(empty_cache)
    one.replace(other)
    assert (CacheEntry("a").read(), CacheEntry("b").read()) == (None, None)


@pytest.mark.parametrize(
    "make", [getattr(os, "mkfifo", os.mkdir), os.mkdir, lambda path: os.symlink(path, path)]
)
def test_anything_else_in_place_of_an_entry_is_a_miss(empty_cache, make):
    entry = CacheEntry("a")
    entry.write(b"binary")
    [path] = files_in(empty_cache)
    path.unlink()
    make(path)
    assert entry.read() is None
    entry.write(b"binary")
    assert entry.read() == (None if path.is_dir() else b"binary")


@pytest.mark.skipif(sys.platform == "win32", reason="there `truncate` writes all the zeros")
def test_an_entry_larger_than_memory_is_not_read(empty_cache):
    CacheEntry("a").write(b"binary")
    os.truncate(files_in(empty_cache)[0], 2**38)
    assert CacheEntry("a").read() is None


def test_a_file_in_place_of_the_folder_is_left_alone(empty_cache):
    empty_cache.write_text("mine")
    CacheEntry("a").write(b"binary")
    assert CacheEntry("a").read() is None
    assert empty_cache.read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_full_or_read_only_disk_keeps_what_it_has(empty_cache, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    def write_half(path, data):
        path.write_text("half")
        refuse()

    CacheEntry("a").write(b"binary")
    before = files_in(empty_cache)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    monkeypatch.setattr(os, "utime", refuse)
    CacheEntry("a").write(b"another")
    CacheEntry("b").write(b"another")
    assert (CacheEntry("a").read(), CacheEntry("b").read()) == (b"binary", None)
    assert files_in(empty_cache) == before


def test_the_size_is_bounded(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "_LIMIT", 100_000)
    for number in range(400):
        CacheEntry(number).write(bytes(1000))
    CacheEntry("too large").write(bytes(100_000))
    assert 50_000 < sum(path.stat().st_size for path in files_in(empty_cache)) <= 100_000
    assert CacheEntry(399).read() == bytes(1000)


def test_the_least_recently_used_goes_first_and_other_files_stay(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "_SHELVES", 1)
    monkeypatch.setattr(cache, "_LIMIT", 2500)
    CacheEntry("used").write(bytes(1000))
    CacheEntry("unused").write(bytes(1000))
    foreign = files_in(empty_cache)[0].with_name("0" * 64)
    foreign.write_bytes(bytes(5000))
    for path in files_in(empty_cache):
        os.utime(path, (0, 0))
    CacheEntry("used").read()
    CacheEntry("new").write(bytes(1000))
    assert [name for name in ("used", "unused", "new") if CacheEntry(name).read()] == ["used", "new"]
    assert foreign.exists()


CONTEND = """
import sys
from xpuc.support import cache
cache._SHELVES, cache._LIMIT = 1, 2**20
print(flush=True)
sys.stdin.read()
hits = 0
for turn in range(200):
    entry, content = cache.CacheEntry(turn % 7), bytes([turn % 7]) * 2**18
    entry.write(content)
    found = entry.read()
    assert found in (None, content)
    hits += found is not None
assert hits
"""


def test_processes_may_write_read_and_trim_at_once(empty_cache, pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    processes = [subprocess.Popen([sys.executable, "-c", CONTEND], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
        process.stdout.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert {path.suffix for path in files_in(empty_cache)} == {".xpuc"}


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XPUC_CACHE_DIR", "off")
    CacheEntry("a").write(b"binary")
    assert CacheEntry("a").read() is None
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "/home/u/.cache/xpuc"),
        ("linux", {"XDG_CACHE_HOME": "/fast"}, "/fast/xpuc"),
        ("linux", {"XDG_CACHE_HOME": "relative"}, "/home/u/.cache/xpuc"),
        ("linux", {"XDG_CACHE_HOME": "/fast", "XPUC_CACHE_DIR": "~/kernels"}, "/home/u/kernels"),
        ("darwin", {}, "/home/u/Library/Caches/xpuc"),
        ("win32", {"LOCALAPPDATA": "/local"}, "/local/xpuc"),
    ],
)
def test_the_folder_follows_the_platform(monkeypatch, platform, variables, expected):
    for name, value in {"HOME": "/home/u", "XDG_CACHE_HOME": "", "XPUC_CACHE_DIR": "", **variables}.items():
        monkeypatch.setenv(name, value)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        folder = cache_folder()
    assert folder == Path(expected)
