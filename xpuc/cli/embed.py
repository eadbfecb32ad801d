"""`xpuc embed`"""

import io
from pathlib import Path

import click

from xpuc.cli.common import FILE, Command, check_name, check_output, loading_options
from xpuc.format.arrays import write_arrays
from xpuc.format.artifact import Artifact
from xpuc.pipelines.embedding import load_embedder
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.progress import showing
from xpuc.support.wording import count, printable


@click.command("embed", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("texts", metavar="TEXTS", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="The .npy file to write.")
@click.option("--prompt-name", metavar="NAME", help="Put this prompt of the model before each text.")
@click.option("--prompt", metavar="TEXT", help="Put this before each text.")
@click.option("--dimensions", type=int, metavar="N", help="Keep each embedding's first N numbers.")
@click.option("--normalize", is_flag=True, help="Scale each embedding to length 1.")
@loading_options
def embed_command(
    path: Path,
    texts: Path,
    output: Path,
    prompt_name: str | None,
    prompt: str | None,
    dimensions: int | None,
    normalize: bool,
    device: str | None,
    target: str | None,
    weights: Path | None,
    threads: int | None,
) -> None:
    """Embed each line of the UTF-8 file TEXTS. Row N of the output is line N, be it empty."""
    check_name(output, ".npy")
    if output.suffix.lower() != ".npy":
        raise XpucError(f"cannot write {output}: embeddings go to an .npy file", f"name it {output}.npy")
    artifact = Artifact.load(path)
    check_output(output, filter(None, [path, texts, weights, artifact.weights_file]))
    lines = _read_lines(texts)
    with showing(is_command=True), load_embedder(artifact, device, target, weights, threads=threads) as model:
        rows = model.encode(
            lines, prompt_name=prompt_name, prompt=prompt, dimensions=dimensions, normalize=normalize
        )
    write_arrays(output, {"embeddings": rows})
    click.echo(printable(f"wrote {output}: {count(len(rows), 'embedding')} of width {rows.shape[1]}"))


def _read_lines(path: Path) -> list[str]:
    """`str.splitlines` would also cut at form feeds and the like, and so shift every later row."""
    hint = "save it as UTF-8 text, with one text a line"
    with reading(path) as file:
        try:
            lines = [line.removesuffix("\n") for line in io.TextIOWrapper(file, "utf-8-sig")]
        except UnicodeDecodeError:
            raise XpucError(f"{path} is not in UTF-8", hint) from None
    if number := next((number for number, line in enumerate(lines, 1) if "\0" in line), None):
        raise XpucError(f"line {number} of {path} has a NUL byte, as UTF-16 and binary files do", hint)
    return lines
