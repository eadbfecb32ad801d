"""The `xpuc` command."""

import io
import os
import sys
from typing import Any

import click

from xpuc.cli.bench import bench_command
from xpuc.cli.chat import chat_command
from xpuc.cli.compile import compile_command
from xpuc.cli.devices import devices_command
from xpuc.cli.doctor import doctor_command
from xpuc.cli.draw import draw_command
from xpuc.cli.embed import embed_command
from xpuc.cli.export import export_command
from xpuc.cli.generate import generate_command
from xpuc.cli.inspect import inspect_command
from xpuc.cli.opt import opt_command
from xpuc.cli.profile import profile_command
from xpuc.cli.run import run_command
from xpuc.cli.serve import serve_command
from xpuc.cli.targets import targets_command
from xpuc.cli.transcribe import transcribe_command
from xpuc.cli.tune import tune_command
from xpuc.cli.verify import verify_command
from xpuc.version import __version__


class _Program(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # Windows' console is Unicode, but Python gives files and pipes a code page of few characters.
        if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
            for stream in sys.stdin, sys.stdout, sys.stderr:
                if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
                    stream.reconfigure(encoding="utf-8", errors=stream.errors)
        # click would else expand *, ~, $NAME and %NAME% in every argument there, a quoted prompt too.
        options["windows_expand_args"] = False
        return super().main(*args, **options)


@click.group(
    cls=_Program,
    commands=[
        compile_command,
        run_command,
        generate_command,
        chat_command,
        embed_command,
        transcribe_command,
        draw_command,
        serve_command,
        export_command,
        inspect_command,
        verify_command,
        bench_command,
        profile_command,
        tune_command,
        devices_command,
        targets_command,
        doctor_command,
        opt_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="xpuc")
@click.option("--debug", is_flag=True, help="Show the traceback of a failure.")
def main(debug: bool) -> None:
    """Compile PyTorch models to SPIR-V, and run them on Level Zero, Vulkan or the CPU."""
