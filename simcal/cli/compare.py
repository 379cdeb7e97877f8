"""simcal compare"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from simcal.cli.cluster import Scheduler, Workers, cluster
from simcal.cli.options import Json, ScenarioPath, names_in

if TYPE_CHECKING:
    import xarray as xr

_PATHS, _NETTING_SETS = 2048, 5


def compare(
    scenario: ScenarioPath,
    calibrators: Annotated[
        str | None,
        Option(metavar="A,B", help="By default the file's own, direct and frozen; the solver is only timed."),
    ] = None,
    paths: Annotated[
        int | None, Option(min=1, metavar="N", help=f"By default the scenario's first {_PATHS:,}.")
    ] = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Compare calibrators: their time, and their error in CVA and PFE against the scenario model."""
    from simcal.analyses import comparison
    from simcal.cli import terminal
    from simcal.formats.scenario.reader import read_scenario

    with terminal.telling_of_compilation():
        file = read_scenario(scenario)
        names = names_in(calibrators)
        if not names:
            names = [file.calibrator_name, "direct", "frozen"] + ["solver"] * (file.portfolio is None)
        entrants, count = {name: file.rival(name) for name in names}, paths or min(file.paths, _PATHS)
        timed = {} if calibrators or "solver" in names else {"solver": file.rival("solver")}
        with cluster(workers, scheduler), terminal.progress_bars() as bar:
            table = comparison.compare(
                file.scenario, count, entrants, portfolio=file.portfolio, progress=bar, timed_only=timed
            )
    table["seconds_per_step"] *= file.paths / count
    table.attrs |= {"dates": len(file.scenario.times), "paths_per_step": file.paths}
    table.attrs["currency"] = file.scenario.currencies.base
    if as_json:
        terminal.print_json(_as_dict(table))
    else:
        _print(table)


def _as_dict(table: xr.Dataset) -> dict[str, Any]:
    """Arrange each figure by calibrator for `--json`.

    Money is the book's total, and `table` is the whole Dataset.
    """
    columns = {
        str(name).removeprefix("total_"): column.to_series().dropna().to_dict()
        for name, column in table.items()
        if column.dims == ("calibrator",)
    }
    return table.attrs | columns | {"table": table.to_dict()}


def _print(table: xr.Dataset) -> None:
    from simcal.cli.terminal import print_table
    from simcal.report.findings import comparison_tables

    print(f"On the same {table.paths:,} paths x {table.dates:,} dates.")
    if sets := table.sizes.get("netting_set", 0):
        money = f"Money is in {table.currency}. " if table.currency else ""
        print(f"{money}Errors are against the scenario model's own values; +- is a standard error.")
    print(f"Times are on one core, and a step recalibrates {table.paths_per_step:,} paths.")
    if sets > _NETTING_SETS:
        print(
            f"These are the {_NETTING_SETS} of {sets:,} netting sets with the largest errors: --json has all."
        )
    for caption, columns in comparison_tables(table, "+-", _NETTING_SETS):
        print_table(caption, columns)
