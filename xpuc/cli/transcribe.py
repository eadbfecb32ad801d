"""`xpuc transcribe`"""

from pathlib import Path

import click

from xpuc.cli.common import FILE, Command, check_output, loading_options
from xpuc.pipelines.speech import FORMATS, load_speech_recognizer
from xpuc.pipelines.speech.recognizer import TASKS
from xpuc.support.errors import XpucError
from xpuc.support.files import check_readable, replacing
from xpuc.support.progress import showing


@click.command("transcribe", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("recordings", metavar="AUDIO...", type=FILE, nargs=-1, required=True)
@click.option("--format", "kind", type=click.Choice(FORMATS), default="txt", help="Text, subtitles or JSON.")
@click.option("-o", "--output", type=FILE, metavar="DIR", help="Write a file for each AUDIO, in this folder.")
@click.option("--language", metavar="NAME", help="The one that is spoken, such as de.  [default: detect it]")
@click.option("--task", type=click.Choice(TASKS), default=TASKS[0], help="translate gives English text.")
@click.option("--prompt", metavar="TEXT", help="Text that suggests spellings and a style.")
@click.option(
    "--num-beams", type=int, metavar="N", help="Follow N texts at once.  [default: the checkpoint's]"
)
@click.option("--no-timestamps", is_flag=True, help="Make one segment of each window.")
@loading_options
def transcribe_command(
    path: Path,
    recordings: tuple[Path, ...],
    kind: str,
    output: Path | None,
    language: str | None,
    task: str,
    prompt: str | None,
    num_beams: int | None,
    no_timestamps: bool,
    device: str | None,
    target: str | None,
    weights: Path | None,
    threads: int | None,
) -> None:
    """Write down what is said in each AUDIO, a WAV, FLAC, MP3 or OGG file."""
    for recording in recordings:
        check_readable(recording)
    files = _output_files(recordings, output, kind, path)
    with load_speech_recognizer(path, device, target, weights, threads=threads) as model:
        for recording, file in zip(recordings, files, strict=True):
            with showing(is_command=True):
                transcript = model.transcribe(
                    recording,
                    language,
                    task,
                    prompt=prompt,
                    num_beams=num_beams,
                    timestamps=not no_timestamps,
                )
            content = transcript.format(kind).encode()
            if file is None:
                click.echo(content, nl=False)
            else:
                with replacing(file) as stream:
                    stream.write(content)


def _output_files(
    recordings: tuple[Path, ...], folder: Path | None, kind: str, artifact: Path
) -> list[Path] | list[None]:
    if folder is None:
        if len(recordings) > 1 and kind in ("srt", "vtt"):
            raise XpucError(
                "each recording's subtitles need a file of their own", "name a folder with -o DIR"
            )
        return [None] * len(recordings)
    if not folder.is_dir():
        raise XpucError(f"{folder} is not a folder", "give one that exists, or redirect the output to a file")
    files: dict[Path, Path] = {}
    for recording in recordings:
        file = folder / f"{recording.stem}.{kind}"
        if file in files:
            raise XpucError(
                f"{files[file]} and {recording} would both be written to {file}", "rename one of them"
            )
        check_output(file, [artifact, *recordings])
        files[file] = recording
    return list(files)
