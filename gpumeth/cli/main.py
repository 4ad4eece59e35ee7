"""The `gpumeth` command."""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer
from typer import Option

import gpumeth
from gpumeth.cli.builder import add_commands
from gpumeth.cli.run_log import StderrLogHandler
from gpumeth.cli.signals import handle_termination_signals
from gpumeth.commands.summaries import EXIT_INVALID_INPUT
from gpumeth.errors import GpumethError

# Garbage collection over the loaded libraries takes 0.2 s at exit, and as long during imports.
atexit.register(gc.freeze)
gc.set_threshold(50_000)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
add_commands(app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpumeth {gpumeth.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Illumina DNA-methylation arrays at biobank scale, on a GPU or the CPU."""


def main(arguments: list[str] | None = None) -> None:
    log, handler = logging.getLogger("gpumeth"), StderrLogHandler()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with handle_termination_signals():
            app(arguments, prog_name="gpumeth")
    except (GpumethError, OSError) as error:
        log.error(str(error))
        sys.exit(EXIT_INVALID_INPUT)
    finally:
        log.removeHandler(handler)
