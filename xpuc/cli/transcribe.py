"""`xpuc transcribe`"""

import click


@click.command("transcribe")
def transcribe_command() -> None:
    raise NotImplementedError
