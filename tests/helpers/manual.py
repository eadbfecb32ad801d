"""Reading the README and the manual, and running their examples in this process."""

import glob
import importlib.util
import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from xpuc.cli import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md")))}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_NOT_CODE = ("text", "json", "dockerfile")
_SYSTEM_TOOLS = (".", "sudo", "apt-get", "micromamba", "docker", "export")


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


def run_examples(page):
    """Runs the page from top to bottom in the working directory, with one namespace for its Python."""
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                _run_command(shlex.split(line, comments=True), status=int(line.endswith("# exits with 1")))
        else:
            assert language in _NOT_CODE, f"mark this block as python, sh or text:\n{code}"


def _run_command(words, status):
    """Commands that install software or take minutes are not run, but what they name must exist."""
    while words and re.match(r"[A-Z_]+=", words[0]):
        words = words[1:]
    match words:
        case []:
            pass
        case ["xpuc", *arguments]:
            arguments = [name for word in arguments for name in (glob.glob(word) if "*" in word else [word])]
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == status, f"{shlex.join(words)}\n{result.output}"
            print(result.stdout)
        case ["make", goal, *_]:
            assert f"\n{goal}:" in (ROOT / "Makefile").read_text()
        case ["pip", *arguments]:
            for extra in ",".join(re.findall(r"\[(.*?)\]", " ".join(arguments))).split(","):
                assert not extra or f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
        case ["python" | "python3", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case [program, *_]:
            assert program in _SYSTEM_TOOLS or program.startswith(".venv/"), f"cannot check {words}"
