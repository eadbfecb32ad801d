"""The files of a Hugging Face model, whether they are in a folder or on the hub."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpuc.format.schema import check_length, check_limits
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_hub
from xpuc.support.files import PathLike, as_path, hub_name, reading
from xpuc.support.wording import list_some

ADAPTER_CONFIG = "adapter_config.json"

_INSIDE = "put the file itself into the folder"


@dataclass(frozen=True)
class Repository:
    place: Path | str
    """A folder, or a name on the hub with an optional `@revision`."""

    @classmethod
    def at(cls, given: PathLike) -> "Repository":
        """A folder, or `hf:NAME`."""
        path = as_path(given)
        if (name := hub_name(given)) is None and not os.path.isdir(path):
            problem = "is not a folder" if os.path.exists(path) else "does not exist"
            raise XpucError(f"{path} {problem}", "give a folder from save_pretrained, or hf:NAME")
        return cls(path if name is None else name)

    @property
    def name(self) -> str:
        """As `from_pretrained` takes it."""
        return str(self.place) if isinstance(self.place, Path) else self.place.partition("@")[0]

    @property
    def revision(self) -> str | None:
        return None if isinstance(self.place, Path) else self.place.partition("@")[2] or None

    def __str__(self) -> str:
        return str(self.place) if isinstance(self.place, Path) else f"hf:{self.place}"

    def find(self, file: str) -> Path | None:
        """Fetches it from the hub if need be. None if it is not there, or the hub does not give it."""
        if isinstance(self.place, Path):
            return self.place / file if os.path.isfile(self.place / file) else None
        with importing_hub():
            from huggingface_hub import errors, hf_hub_download
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
            return None

    def read_json(self, file: str) -> dict[str, Any]:
        if (path := self.find(file)) is None:
            hint = "check the name and the network"
            if isinstance(self.place, Path):
                hint = inner_folders_hint(self.place, [file]) or "check the folder"
            raise XpucError(f"cannot find {file} in {self}", hint)
        return read_json(path)


def inner_folders_hint(folder: Path, files: Iterable[str]) -> str | None:
    """Names its folders that have one of these files, as a trainer's checkpoints do."""
    found = {
        str(each.parent) for file in files for step in ("*", "*/*") for each in folder.glob(f"{step}/{file}")
    }
    return f"give the folder inside it: {list_some(sorted(found))}" if found else None


def file_within(folder: Path, name: object) -> Path:
    """The file that a checkpoint names, unless that leads out of its folder.

    In the hub's cache, each file of `snapshots/REVISION` is a link into `blobs` beside that. From there it
    may lead on to the `blobs` that all of the cache's models share.
    """
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise XpucError(f"{folder} names the file {name!r}, which is not inside it", _INSIDE)
    path, root = as_path(folder / name), Path(os.path.realpath(folder))
    models = [each.parent for each in root.parents if each.name == "snapshots"]
    caches = [each.parent for each in models if each.name.startswith("models--")]
    blobs = [each / "blobs" for each in (*models, *caches)]
    if not any(Path(os.path.realpath(path)).is_relative_to(each) for each in (root, *blobs)):
        raise XpucError(f"{path} is a link that leads out of its folder", _INSIDE)
    if not os.path.isfile(path):
        raise XpucError(f"{path} is missing, or is no regular file", "download, copy or save it again")
    return path


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one object."""
    try:
        with reading(path) as file:
            check_length(path.stat().st_size, "it")
            text = file.read()
        check_limits(text, "it")
        if not isinstance(content := json.loads(text), dict):
            raise ValueError("it holds no object")
    except ValueError as error:
        raise XpucError(f"{path} is not valid JSON: {error}", "download or save it again") from error
    return content
