"""`xpuc embed`"""

import click


@click.command("embed")
def embed_command() -> None:
    raise NotImplementedError
