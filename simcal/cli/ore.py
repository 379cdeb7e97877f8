"""simcal ore"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Option

from simcal.cli.options import Json

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_ROWS_SHOWN = 30
_ALONE, _STORE = "ore_alone", "run.zarr"


class Results(NamedTuple):
    """What a project's runs give, before any of it is written to the user's folder."""

    reports: dict[str, Path]
    """ORE's files, by their names in that folder."""
    trades: pd.DataFrame
    netting_sets: pd.DataFrame
    models: dict[str, str]


def ore(
    project: Annotated[Path, typer.Argument(metavar="ORE.xml", help="The project's main file.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the reports.")],
    model: Annotated[
        str, Option(help="The model that moves the smiles, and values under them.")
    ] = "rough-bergomi",
    calibrator: Annotated[str, Option(help="What fits that model at each node.")] = "direct",
    leave: Annotated[list[str] | None, Option(metavar="ID", help="A trade to leave to ORE.")] = None,
    leave_set: Annotated[
        list[str] | None, Option(metavar="ID", help="A netting set that keeps the values of ORE alone.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace reports that are there.")] = False,
    as_json: Json = False,
) -> None:
    """Run an ORE project with moving smiles, and write ORE's reports. Start it where you would start ORE."""
    from simcal.cli import terminal
    from simcal.errors import InputError
    from simcal.files import user_path, whole_files
    from simcal.formats.ore.project import work_folder
    from simcal.formats.table import write_csv

    out = user_path(out)
    if not overwrite and (earlier := next(out.glob("*.csv"), None)):
        raise InputError(f"{earlier} exists: give another folder, or --overwrite to replace its reports")
    with work_folder() as work, terminal.telling_of_compilation():
        found = _results(
            project, work, out / _STORE, overwrite, model, calibrator, leave or [], leave_set or []
        )
        with whole_files() as draft_of:
            for name, file in found.reports.items():
                shutil.copyfile(file, draft_of(out / name))
            write_csv(found.trades, draft_of(out / "valued_by.csv"))
            write_csv(found.netting_sets, draft_of(out / "comparison.csv"))
    if as_json:
        trades, sets = (each.to_dict("records") for each in (found.trades, found.netting_sets))
        terminal.print_json({"trades": trades, "netting_sets": sets, "models": found.models})
    else:
        _print("Who valued each trade", found.trades)
        _print("Netting sets. As in ORE, every figure is discounted", found.netting_sets)
    terminal.note(f"\nWrote ORE's reports to {out}, and those of ORE alone to {out / _ALONE}")
    if found.models:
        terminal.note(f"Next: simcal report {out / _STORE} --out report.html")
    elif (out / _STORE).exists():
        terminal.note(f"simcal valued no trade, so {out / _STORE} is still that of an earlier run")


def _results(
    ore_xml: Path,
    work: Path,
    store: Path,
    overwrite: bool,
    model: str,
    calibrator: str,
    leave: list[str],
    leave_sets: list[str],
) -> Results:
    """Run the project. The `store` is finished last, so that a failure of ORE's leaves an earlier one."""
    from simcal.cli import terminal
    from simcal.cli.ore_smiles import SmiledProject, chosen_calibrator
    from simcal.formats.ore.comparison import compared, netting_set_table, trade_table
    from simcal.formats.ore.project import Project, reports_in
    from simcal.models.catalogue import find_model

    chosen, project = chosen_calibrator(calibrator, find_model(model)), Project(ore_xml, work)
    terminal.note("ORE builds its market and its scenarios, and values the project alone")
    alone, concluded = project.simulate(), []
    smiled = SmiledProject(project, alone, chosen, leave, leave_sets, terminal.note)

    def conclude(run: xr.Dataset | None) -> xr.Dataset:
        cube, again = (alone.cube, alone) if run is None else smiled.completed(run)
        folder = project.report(cube, again)
        concluded.append((folder, compared((alone.cube, cube), (alone.folder, folder), smiled.reasons)))
        return concluded[-1][1]

    run = smiled.store(store, overwrite, conclude) if smiled.ours else None
    if not concluded:  # simcal has no trades, or an interrupted command had finished the store
        conclude(run)
    folder, figures = concluded[-1]
    reports = {file.name: file for file in reports_in(folder)}
    reports |= {f"{_ALONE}/{file.name}": file for file in reports_in(alone.folder)}
    models = {name: repr(each) for name, each in smiled.models.items()}
    return Results(reports, trade_table(figures), netting_set_table(figures), models)


def _print(title: str, table: pd.DataFrame) -> None:
    from simcal.cli import terminal

    shown = table.head(_ROWS_SHOWN)
    texts = {name: [x if isinstance(x, str) else f"{x:,.2f}" for x in shown[name]] for name in shown}
    terminal.print_table(
        title + f" (the first {_ROWS_SHOWN} of {len(table):,})" * (len(table) > _ROWS_SHOWN), texts
    )
