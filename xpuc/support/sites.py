"""A line of a model's code as messages name it, and hints that suit whoever owns that line."""

import linecache
import os
import re
from pathlib import PurePath

_INSTALLED = re.compile(
    r".*(?:-packages|transformers_modules|[/\\]torch[/\\]hub)[/\\]([^/\\]+?)(?:\.py$|[/\\])"
)
"""By pip, or as the code that comes with a model from a hub."""


class Site(str):
    """`model.py:41 in Whiten.forward`, or as much of it as is known."""

    file: str
    line: int
    function: str

    def __new__(cls, file: str = "", line: int = 0, function: str = "") -> "Site":
        place = file and f"{PurePath(file).name}:{line}"
        site = super().__new__(cls, " in ".join(filter(None, (place, function))))
        site.file, site.line, site.function = file, line, function
        return site

    @property
    def at(self) -> str:
        """As the end of a phrase."""
        return f" at {self}" if self else ""

    @property
    def is_editable(self) -> bool:
        # The cells of a notebook have no files.
        is_at_hand = self.file.startswith("<") or self.file in linecache.cache or os.path.isfile(self.file)
        return is_at_hand and not _INSTALLED.match(self.file)

    def hint(self, change: str, otherwise: str = "") -> str:
        """`change` is to be made to this line, and `otherwise` needs no edit. Both are imperatives."""
        if self.is_editable:
            return f"{change}, or {otherwise}" if otherwise else change
        if installed := _INSTALLED.match(self.file):
            edit = f"that line is {installed[1]}'s, so override its method in a subclass, and there {change}"
        else:
            edit = f"if you have the model's source, {change}"
        return f"{otherwise}; otherwise, {edit}" if otherwise else edit
