"""simcal report"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run: Annotated[Path, typer.Argument(help="A store that `simcal run --out` wrote.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    comparison: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Include what `simcal compare --json` printed.")
    ] = None,
) -> None:
    """Write a run's report: one self-contained HTML file."""
    from simcal.cli.compare import read_comparison
    from simcal.cli.terminal import telling_of_compilation
    from simcal.report.html import write_report

    with telling_of_compilation():
        print(
            f"Wrote {write_report(run, out, comparison=read_comparison(comparison) if comparison else None)}"
        )
