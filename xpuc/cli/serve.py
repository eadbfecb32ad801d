"""`xpuc serve`"""

import click


@click.command("serve")
def serve_command() -> None:
    raise NotImplementedError
