"""The `simcal` command. Each command imports what it needs when it runs, so that --help is quick."""

import atexit
import contextlib
import gc
import sys
import warnings
from typing import Any

import typer

from simcal.cli import (
    backtest,
    calibrate,
    check,
    compare,
    crif,
    exposure,
    init,
    ore,
    report,
    run,
    studies,
    train,
)
from simcal.cli.escapes import VisibleOutput, visible

app = typer.Typer(
    help="Recalibrate a pricing model at every node of a Monte Carlo risk simulation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init.init,
    check.check,
    run.run,
    compare.compare,
    studies.stress,
    studies.risk,
    studies.whatif,
    studies.var,
    studies.explain,
    backtest.backtest,
    calibrate.calibrate,
    crif.crif,
    exposure.exposure,
    ore.ore,
    report.report,
    train.train,
):
    app.command()(command)


def _plain_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return visible(f"Warning: {message}\n")


def main() -> None:
    # Collecting among the libraries' objects, as they load and at exit, is a fifth of a small run's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = _plain_warning
    try:
        with contextlib.redirect_stdout(sys.stdout and VisibleOutput(sys.stdout)):  # type: ignore[type-var]
            app(prog_name="simcal")
    except Exception as error:
        from simcal.errors import InputError

        if not isinstance(error, InputError | OSError | MemoryError):
            raise
        sys.exit(visible(f"Error: {str(error) or 'out of memory'}"))
