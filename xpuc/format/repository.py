"""The files of a Hugging Face model, whether they are in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpuc.format.schema import check_length, check_limits
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_hub
from xpuc.support.files import reading


@dataclass(frozen=True)
class Repository:
    place: Path | str
    """A folder, or a name on the hub with an optional `@revision`."""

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
            return self.place / file if (self.place / file).is_file() else None
        with importing_hub():
            from huggingface_hub import errors, hf_hub_download
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
            return None

    def read_json(self, file: str) -> dict[str, Any]:
        if (path := self.find(file)) is None:
            raise XpucError(f"{self} has no {file}", "download or save the model again")
        return read_json(path)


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
