"""Reading and writing files, with errors for people."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from xpuc.runtime import interrupts
from xpuc.runtime.errors import XpucError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise XpucError(f"expected the path of a file, not {type(path).__name__}")
    try:
        is_valid = b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise XpucError(f"{path!r} is not a valid path")
    return Path(path)


def hub_name(model: PathLike) -> str | None:
    """What follows `hf:`, if that is how a model is given."""
    text = os.fspath(model)
    return text[3:].lstrip("/") if text[:3].lower() == "hf:" and not os.path.lexists(text) else None


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise XpucError(f"{path} does not exist", "check the path") from error
    except OSError as error:
        raise XpucError(f"cannot read {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has finished, and otherwise disappears."""
    with _temporary_beside(path) as (temporary, destination):
        with _writing(temporary, destination) as file:
            yield file
        temporary.replace(destination)
    _sync_folder(destination.parent)


def replace_pair(
    path: Path,
    write: Callable[[BinaryIO], None],
    companion: Path,
    write_companion: Callable[[BinaryIO], None],
    mark: str,
) -> None:
    """Replace a file together with the one that it names by `mark`, such as a digest of that one's content.

    No system renames two files at once. So the new companion waits beside the old under a name that follows
    from `mark`, where `find_companion` looks first, and the pair is whole wherever the process is killed.
    """
    with _temporary_beside(path) as (temporary, destination):
        with _writing(temporary, destination) as file:
            write(file)
        with _temporary_beside(companion) as (draft, place):
            with _writing(draft, place) as file:
                write_companion(file)
            with interrupts.held():
                waiting = draft.replace(place.with_name(_waiting_name(place, _short_hash(mark))))
                _sync_folder(place.parent)
                temporary.replace(destination)
                _sync_folder(destination.parent)
                waiting.replace(place)
                _sync_folder(place.parent)
    with suppress(OSError):
        for left_by_a_kill in place.parent.glob(_waiting_name(place, "*")):
            left_by_a_kill.unlink()


def find_companion(companion: Path, mark: str) -> Path:
    """Where `replace_pair` has put it."""
    place = Path(os.path.realpath(companion))
    waiting = place.parent / _waiting_name(place, _short_hash(mark))
    return waiting if os.path.isfile(waiting) else companion


def _waiting_name(place: Path, version: str) -> str:
    return f".xpuc-{_short_hash(place.name)}-{version}.new"


def _short_hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


@contextmanager
def _writing(temporary: Path, destination: Path) -> Iterator[BinaryIO]:
    with temporary.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        # NumPy writes an array through C's own buffer, and does not say when the last of it is refused.
        if os.fstat(file.fileno()).st_size < file.tell():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with suppress(OSError):
        shutil.copymode(destination, temporary)


def check_readable(path: Path) -> None:
    with reading(path):
        pass


def check_writable(path: Path) -> None:
    """Fail now where `replacing` would fail after long work."""
    with _temporary_beside(path):
        pass


@contextmanager
def _temporary_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    # Renaming onto a link would replace the link, not the file that it names.
    destination = Path(os.path.realpath(path))
    temporary = destination.parent / f".xpuc-{os.urandom(8).hex()}.tmp"
    try:
        if destination.exists() and not destination.is_file():
            raise XpucError(f"cannot write {path}: it is not a regular file", "give the name of a file")
        if not destination.parent.is_dir():
            raise XpucError(
                f"cannot write {path}: there is no folder {destination.parent}", "create it first"
            )
        temporary.touch(exist_ok=False)
        yield temporary, destination
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _sync_folder(folder: Path) -> None:
    """Make a rename durable, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
