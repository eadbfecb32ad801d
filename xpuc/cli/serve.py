"""`xpuc serve`"""

import logging
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command


@click.command("serve", cls=Command)
@click.argument("paths", metavar="ARTIFACT...", nargs=-1, required=True, type=FILE)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a key.")
@click.option("--port", default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", metavar="KEY", envvar="XPUC_API_KEY", show_envvar=True, help="Require this key.")
@click.option(
    "--slots", type=int, metavar="N", help="Requests that a model runs at once.  [default: by kind]"
)
@click.option("--queue", default=128, show_default=True, metavar="N", help="Requests that may wait for each.")
@click.option("--device", metavar="NAME", help="level_zero[:N], xpu[:N], vulkan[:N], opencl[:N] or cpu.")
@click.option("--target", metavar="NAME", help="Run this variant instead of the best for the device.")
@click.option("--threads", type=int, metavar="N", help="On the device cpu, use at most so many threads.")
def serve_command(paths: tuple[Path, ...], **options: Any) -> None:
    """Serve the models over HTTP, in OpenAI's protocol. Each one's id is its file's stem."""
    from xpuc.serving import serve

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("xpuc.serving").setLevel(logging.INFO)
    serve(paths, **options)
