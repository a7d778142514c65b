"""The `jitkern` command. Results go to stdout; progress and errors go to stderr."""

import sys
from typing import Annotated

import typer

from jitkern import __version__
from jitkern._base.errors import JitkernError
from jitkern._cli import contents, doctor, explain, prune, serve, traffic, transfer, tune, warm
from jitkern._cli.options import BadUsage, CacheDir
from jitkern._cli.output import tell

app = typer.Typer(
    help="Compile GPU kernels ahead of time, and look after the cache that holds them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(warm.warm, tune.tune, contents.ops, explain.explain, doctor.doctor),
    *(contents.ls, contents.verify, prune.prune, contents.clear),
    *(transfer.export, transfer.import_, transfer.push, transfer.pull, traffic.traffic),
):
    app.command(command.__name__.removesuffix("_"))(command)
# What follows the server's name is its own.
app.command("serve", context_settings={"allow_interspersed_args": False})(serve.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jitkern {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    cache_dir: CacheDir = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """`--cache-dir` may stand before the command as well as after it."""


def main() -> None:
    try:
        app(prog_name="jitkern")
    except (JitkernError, OSError) as error:
        tell(error)
        sys.exit(2 if isinstance(error, BadUsage) else 1)
