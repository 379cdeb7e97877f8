"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

ScenarioPath = Annotated[Path, Argument(help="A scenario file, such as `simcal init` writes.")]
Json = Annotated[bool, Option("--json", help="Print the figures as JSON, and nothing else.")]
Paths = Annotated[int | None, Option(min=1, metavar="N", help="In place of the file's number.")]


def names_in(text: str | None) -> list[str]:
    """Split an option such as `--keep spot,params` into names, at commas or spaces."""
    return (text or "").replace(",", " ").split()


def fixed_parameter(text: str) -> tuple[str, float]:
    """Split one `--fix NAME=VALUE` into its name and its number."""
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise BadParameter(f"write NAME=VALUE, as in kappa=2, not {text!r}", param_hint="--fix") from None


def refuse_existing(out: Path | None, overwrite: bool) -> None:
    from simcal.errors import InputError
    from simcal.files import user_path

    if out and user_path(out).exists() and not overwrite:
        raise InputError(f"{out} exists: choose another name, or replace it with --overwrite")
