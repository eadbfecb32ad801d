"""`xpuc generate`, and the options that `xpuc chat` shares with it."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command, loading_options, together
from xpuc.pipelines.language.generation import Generation
from xpuc.pipelines.language.model import MAX_NEW_TOKENS, LanguageModel, load_language_model
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.progress import showing, stage

generating_options = together(
    click.option(
        "--temperature", default=0.0, metavar="T", help="Sample at this temperature.  [default: greedy]"
    ),
    click.option(
        "--top-p", default=1.0, metavar="P", help="Sample from the likeliest tokens that add up to P."
    ),
    click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens."),
    click.option(
        "--min-p", type=float, metavar="P", help="Sample from tokens at least P times as likely as the best."
    ),
    click.option("--seed", type=int, metavar="N", help="Make sampling repeatable."),
    click.option(
        "--repetition-penalty", type=float, metavar="X", help="Above 1, discourage the text's tokens."
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the text before this. May be repeated."),
    click.option(
        "--draft", metavar="prompt|ARTIFACT", help="Speculate, by prompt lookup or with a smaller model."
    ),
    loading_options,
)
"""The keywords of `generating`."""

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "stop")


@contextmanager
def generating(
    path: Path, draft: str | None, **options: Any
) -> Iterator[tuple[LanguageModel, Callable[..., Generation]]]:
    """The model, and its `generate` with the options filled in."""
    sampling = {name: options.pop(name) for name in _SAMPLING}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with ExitStack() as stack:
        model = stack.enter_context(load_language_model(path, **options))
        drafter: Any = draft
        if draft not in (None, "prompt"):
            smaller = load_language_model(Path(draft), model.device, threads=options["threads"])
            drafter = stack.enter_context(smaller)
        yield model, partial(model.generate, draft=drafter, **sampling)


def print_pieces(generation: Generation, printed: list[str]) -> None:
    """They are also added to `printed`, which so outlasts Ctrl-C."""
    with showing():
        stage("read the prompt")
        first = next(generation, "")
    for piece in chain([first], generation):
        print(piece, end="", flush=True)
        printed.append(piece)
    print(flush=True)


@click.command("generate", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Put PROMPT in the model's chat template, as the user's turn.")
@click.option(
    "-n",
    "--max-new-tokens",
    type=int,
    metavar="N",
    help=f"Stop after N.  [default: the checkpoint's limit, or {MAX_NEW_TOKENS}]",
)
@click.option("--num-beams", type=int, metavar="N", help="Search with N beams.  [default: the checkpoint's]")
@click.option("--json-schema", type=FILE, help="Write JSON that meets the schema in this file.")
@generating_options
def generate_command(
    prompt: str,
    chat: bool,
    max_new_tokens: int | None,
    num_beams: int | None,
    json_schema: Path | None,
    **options: Any,
) -> None:
    """Stream the text with which the language model in ARTIFACT continues PROMPT."""
    if not prompt:
        raise XpucError("the prompt is empty", "give the model some text to start from")
    schema = json_schema and _read_schema(json_schema)
    with generating(**options) as (model, generate):
        generation = generate(
            [{"role": "user", "content": prompt}] if chat else prompt,
            max_new_tokens=max_new_tokens,
            num_beams=num_beams,
            json_schema=schema,
        )
        print_pieces(generation, [])
    if generation.stop_reason == "context_length":
        click.echo(f"stopped: the context of {model.context_length} tokens is full", err=True)
    elif generation.stop_reason == "max_new_tokens" and json_schema:
        raise XpucError("the JSON is cut short by the token limit", "raise it with -n")
    elif generation.stop_reason == "end_token" and len(generation.tokens) == 1 and not (chat or json_schema):
        click.echo("stopped: the model ended the text at once; a chat model wants --chat", err=True)


def _read_schema(path: Path) -> Any:
    with reading(path) as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise XpucError(f"{path} is not JSON: {error}", "give a file that holds a JSON Schema") from None
