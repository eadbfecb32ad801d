"""Reading and writing files, with errors for people. A new file replaces an old one only once it is whole."""

import errno
import hashlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

from xpuc.support import interrupts
from xpuc.support.errors import XpucError

if sys.platform == "win32":
    from xpuc.support.windows import check_name, open_shared, replace
else:
    import fcntl
    from os import open as open_shared
    from os import replace

PathLike: TypeAlias = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")
_DRAFT_NAME = f"xpuc-{'[0-9a-f]' * 16}.tmp"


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
    as_path(model)  # It refuses what is no path.
    text = os.fspath(model)
    return text[3:].lstrip("/") if text[:3].lower() == "hf:" and not os.path.lexists(text) else None


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", opener=open_shared) as file:
            yield file
    except FileNotFoundError as error:
        raise XpucError(f"{path} does not exist", "check the path") from error
    except OSError as error:
        raise XpucError(f"cannot read {path}: {error.strerror or error}") from error


@contextmanager
def reading_download(path: Path) -> Iterator[BinaryIO]:
    """As `reading`, for a file so large that a clone of its repository may have only a pointer to it."""
    with reading(path) as file:
        if cast(io.BufferedReader, file).peek().startswith(b"version https://git-lfs"):
            raise XpucError(
                f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository"
            )
        yield file


def check_readable(path: Path) -> None:
    with reading(path):
        pass


def check_writable(path: Path) -> None:
    """Fail now where `replacing` would fail after long work."""
    with _drafting(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has finished, and otherwise disappears."""
    with _drafting(path) as draft:
        yield draft.file
        draft.finish()
        draft.publish(draft.destination)
    _sync_folder(draft.destination.parent)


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
    with _drafting(path) as draft:
        write(draft.file)
        draft.finish()
        with _drafting(companion) as companion_draft:
            write_companion(companion_draft.file)
            companion_draft.finish()
            place = companion_draft.destination
            waiting = place.with_name(_waiting_name(place, _short_hash(mark)))
            with interrupts.held():
                companion_draft.publish(waiting)
                _sync_folder(place.parent)
                draft.publish(draft.destination)
                _sync_folder(draft.destination.parent)
                replace(waiting, place)
                _sync_folder(place.parent)


def find_companion(companion: Path, mark: str) -> Path:
    """Where the companion with this mark is: in its place, unless `replace_pair` was killed."""
    return next(filter(os.path.isfile, _waiting(companion, _short_hash(mark))), companion)


def remove_waiting(companion: Path) -> None:
    """Delete what a killed `replace_pair` left, once the file that names the companion has been replaced."""
    with suppress(OSError):
        for path in _waiting(companion, "*"):
            path.unlink()


def _waiting(companion: Path, version: str) -> list[Path]:
    """The companions that wait to be renamed. Those of earlier releases start with a dot."""
    place = Path(os.path.realpath(companion))
    return [path for dot in ("", ".") for path in place.parent.glob(dot + _waiting_name(place, version))]


def _waiting_name(place: Path, version: str) -> str:
    return f"xpuc-{_short_hash(place.name)}-{version}.new"


def _short_hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


class _Draft:
    """A new file in the folder of `destination`. Unless it is published, closing it removes it."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self._path = destination.with_name(f"xpuc-{os.urandom(8).hex()}.tmp")
        unnamed = _open_unnamed(destination.parent)
        self._has_name = unnamed is None
        self.file = _open_named(self._path) if unnamed is None else unnamed

    def finish(self) -> None:
        """Flush the file to the disk, with the permissions of the file that it replaces."""
        self.file.flush()
        os.fsync(self.file.fileno())
        # NumPy writes an array through C's own buffer, and does not say when the last of it is refused.
        if os.fstat(self.file.fileno()).st_size < self.file.tell():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with suppress(OSError):
            mode = stat.S_IMODE(self.destination.stat().st_mode)
            os.chmod(self._path if self._has_name else self.file.fileno(), mode)

    def publish(self, path: Path) -> None:
        """Give it this name in its folder."""
        if not self._has_name:
            # A link cannot replace a file, so a draft that must do that has a name for a moment.
            with suppress(FileExistsError):
                return self._link(path)
            self._link(self._path)
        if sys.platform == "win32":
            self.file.close()  # Windows renames no open file.
        replace(self._path, path)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._path.unlink()

    def _link(self, path: Path) -> None:
        # Python follows the link in /proc only if it is given a folder's descriptor, which goes unused here.
        descriptor = self.file.fileno()
        os.link(_DESCRIPTORS / str(descriptor), path, src_dir_fd=descriptor)


@contextmanager
def _drafting(path: Path) -> Iterator[_Draft]:
    if sys.platform == "win32":
        check_name(path)
    # Renaming onto a link would replace the link, not the file that it names.
    destination = Path(os.path.realpath(path))
    try:
        if destination.exists() and not destination.is_file():
            raise XpucError(f"cannot write {path}: it is not a regular file", "give the name of a file")
        if not destination.parent.is_dir():
            raise XpucError(
                f"cannot write {path}: there is no folder {destination.parent}", "create it first"
            )
        _remove_abandoned(destination.parent)
        with closing(_Draft(destination)) as draft:
            yield draft
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror or error}") from error


def _sync_folder(folder: Path) -> None:
    """Make a rename durable, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """Delete the drafts that killed processes left. Those of earlier releases start with a dot."""
    with suppress(OSError):
        for path in folder.glob(f"*{_DRAFT_NAME}"):
            if path.name.startswith(("xpuc-", ".xpuc-")) and path.is_file():
                with suppress(OSError), _unless_in_use(path):
                    path.unlink()


@contextmanager
def _unless_in_use(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield  # Windows deletes no open file.
        return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """None where the system or the file system has no such files, as on NFS."""
    if sys.platform != "linux" or not _DESCRIPTORS.is_dir():
        return None
    try:
        return _locked(os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
    except OSError:
        return None


def _open_named(path: Path) -> BinaryIO:
    # Until it is locked, another process may take it for abandoned.
    while True:
        file = _locked(path.open("xb"))
        if path.exists():
            return file
        file.close()


def _locked(file: BinaryIO) -> BinaryIO:
    if sys.platform != "win32":
        with suppress(OSError):  # Where there are no locks, nobody removes it either.
            fcntl.flock(file, fcntl.LOCK_EX)
    return file
