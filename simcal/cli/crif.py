"""simcal crif"""

from pathlib import Path
from typing import Annotated

from typer import Option

from simcal.cli.options import Json, ScenarioPath, refuse_existing


def crif(
    scenario: ScenarioPath,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The CRIF file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
    as_json: Json = False,
) -> None:
    """Write day 0's SIMM sensitivities as CRIF, and print the margin."""
    import simcal
    from simcal.cli import terminal
    from simcal.report.numbers import amount

    refuse_existing(out, overwrite)
    with terminal.telling_of_compilation():
        file = simcal.read_scenario(scenario)
        if file.portfolio is None:
            raise simcal.InputError(f"{scenario} needs a [portfolio]")
        margins = simcal.write_day0_crif(
            simcal.Valuation(file.portfolio, file.scenario, file.calibrator), out
        )
    terminal.note(f"Wrote {out}")
    sides = dict(zip(("received", "posted"), zip(*margins.values(), strict=True), strict=True))
    if as_json:
        terminal.print_json({side: dict(zip(margins, each, strict=True)) for side, each in sides.items()})
    else:
        columns = {side: map(amount, each) for side, each in sides.items()}
        terminal.print_table("SIMM on day 0", {"netting set": margins, **columns})
