"""`xpuc chat`"""

import click


@click.command("chat")
def chat_command() -> None:
    raise NotImplementedError
