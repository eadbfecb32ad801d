"""`xpuc generate`"""

import io
import sys
from pathlib import Path

import click

from xpuc.cli.common import FILE, Command, loading_options
from xpuc.pipelines.language.model import MAX_NEW_TOKENS, load_language_model
from xpuc.support.errors import XpucError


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
@click.option(
    "--temperature", default=0.0, metavar="T", help="Sample at this temperature.  [default: greedy]"
)
@click.option("--top-p", default=1.0, metavar="P", help="Sample from the likeliest tokens that add up to P.")
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@loading_options
def generate_command(
    path: Path,
    prompt: str,
    chat: bool,
    max_new_tokens: int | None,
    temperature: float,
    top_p: float,
    seed: int | None,
    device: str | None,
    target: str | None,
    weights: Path | None,
    threads: int | None,
) -> None:
    """Stream the text with which the language model in ARTIFACT continues PROMPT."""
    if not prompt:
        raise XpucError("the prompt is empty", "give the model some text to start from")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with load_language_model(path, device, target, weights, threads=threads) as model:
        generation = model.generate(
            [{"role": "user", "content": prompt}] if chat else prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
        )
        for piece in generation:
            print(piece, end="", flush=True)
        print(flush=True)
    if generation.stop_reason == "context_length":
        click.echo(f"stopped: the context of {model.context_length} tokens is full", err=True)
    elif generation.stop_reason == "end_token" and len(generation.tokens) == 1 and not chat:
        click.echo("stopped: the model ended the text at once; a chat model wants --chat", err=True)
