"""Reading the README and the manual, and running their examples in this process."""

import contextlib
import glob
import io
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from xpuc.cli import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    page.name: page
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*/*.md")))
}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Session:
    """What a page's examples left behind."""

    printed: str
    variables: dict

    def __getitem__(self, name):
        return self.variables[name]


def blocks(page):
    """Each fenced block's language and text."""
    return _BLOCK.findall(page.read_text())


def prose(page):
    return _BLOCK.sub("", page.read_text())


def sections(page):
    """The text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)\n", page.read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(script):
    """The words of each command in an `sh` block, with the exit status that it should have."""
    for line in script.replace("\\\n", " ").splitlines():
        if words := shlex.split(re.sub(r"^([A-Z_]+=\S* +)+", "", line), comments=True):
            yield words, int(line.endswith("# exits with 1"))


def has_examples(page):
    return any(
        language == "python" or (language == "sh" and any(words[0] == "xpuc" for words, _ in commands(code)))
        for language, code in blocks(page)
    )


def run_examples(page):
    """Runs a page's Python and `xpuc` commands in the working directory, and checks its `output` blocks."""
    variables, printed = {"__name__": "__main__"}, []
    for language, code in blocks(page):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(code, page.name, "exec"), variables)
            printed.append(stream.getvalue())
        elif language == "sh":
            printed.append("".join(_run(*command) for command in commands(code) if command[0][0] == "xpuc"))
        elif language == "output":
            assert shows(printed[-1], code), f"the page shows\n{code}\nbut the example printed\n{printed[-1]}"
    return Session("".join(printed), variables)


def shows(printed, shown):
    """Whether `shown` is a run of the lines in `printed`. Spaces may vary, and `…` is any text in a line."""
    pattern = ".*".join(map(re.escape, _squeezed(shown).split("…")))
    return re.search(f"^{pattern}$", _squeezed(printed), re.MULTILINE) is not None


def _squeezed(text):
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def _run(words, status):
    arguments = [name for word in words[1:] for name in (glob.glob(word) if "*" in word else [word])]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, f"{shlex.join(words)}\n{result.output}"
    return result.stdout
