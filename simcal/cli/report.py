"""simcal report"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run: Annotated[str, typer.Argument(help="The folder or URL of a stored run.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    include: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.json", help="What compare, risk, stress, var or explain printed with --json."
        ),
    ] = None,
) -> None:
    """Write a run's report: one self-contained HTML file."""
    from simcal.cli.terminal import telling_of_compilation
    from simcal.report.html import write_report

    with telling_of_compilation():
        print(f"Wrote {write_report(run, out, include=include or ())}")
