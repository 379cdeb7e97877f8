"""The commands that value a book again after a change: stress, risk, whatif, var and explain."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from simcal.cli.batch import (
    Csv,
    Output,
    Overwrite,
    Parquet,
    SetAside,
    Start,
    end,
    open_book,
    open_stored,
    working,
)
from simcal.cli.cluster import Scheduler, Workers
from simcal.cli.options import Json, Paths, names_in, refuse_existing

if TYPE_CHECKING:
    import pandas as pd

Moved = Annotated[Path | None, Option(metavar="FILE", help="A stored run's scenario file, if it has moved.")]


def _amounts(values: Any, errors: Any = None) -> list[str]:
    from simcal.report.numbers import with_error

    return [with_error(x, None if errors is None else errors[i], "+-") for i, x in enumerate(values)]


def stress(
    start: Start,
    scenario: Moved = None,
    paths: Paths = None,
    set_aside: SetAside = False,
    as_json: Json = False,
    csv: Csv = None,
    parquet: Parquet = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run the book under each of the file's [stresses], on the same random numbers."""
    import simcal
    from simcal.cli import terminal

    output = Output("stress", as_json, csv, parquet, overwrite)
    with terminal.telling_of_compilation():
        file = (book := open_book(start, set_aside, scenario)).file
        if not (stresses := file.sections.stresses):
            raise simcal.InputError(
                f"{file.path} has no stresses: add one, such as [stresses.crash] with spot = -0.3"
            )
        paths = paths or book.paths
        given = {"portfolio": file.portfolio, "calibrator": file.calibrator, "run": book.run_on(paths)}
        with working(workers, scheduler, file) as bars:
            table = simcal.stress(file.scenario, paths, stresses, **given, progress=bars)

    def show() -> None:
        for name in table["netting_set"].values.tolist():
            own = table.sel(netting_set=name)
            columns = {"stress": own["stress"].values.tolist(), "value": _amounts(own["value"].values)}
            given = (key for key in ("cva", "dva", "fva", "mva") if own[key].notnull().any())
            columns |= {key.upper(): _amounts(own[key].values) for key in given}
            if "CVA" in columns:
                columns["change in CVA"] = _amounts(own["cva_change"].values, own["cva_change_error"].values)
            columns["peak PFE"] = _amounts(own["peak_pfe"].values)
            terminal.print_table(f"Netting set {name}", columns)

    output.finish_with(table, file.set_aside, show)


_ADJUSTMENTS = {"cva": "CVA", "dva": "DVA", "fva": "FVA"}


def _print_figures(title: str, rows: pd.DataFrame, labels: list[str], figures: dict[str, str]) -> None:
    """Print some `labels`, and under their titles those `figures` that any row has, with their errors."""
    from simcal.cli import terminal

    columns = {key: rows[key].tolist() for key in labels}
    for key in (key for key in figures if rows[key].notna().any()):
        columns[figures[key]] = _amounts(rows[key].to_numpy(), rows[f"{key}_error"].to_numpy())
    terminal.print_table(title, columns)


def risk(
    start: Start,
    factors: Annotated[
        str | None, Option(metavar="A,B", help="Some of spot, vol, vega, credit, rate and correlation.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write the whole table here, as CSV or Parquet.")
    ] = None,
    scenario: Moved = None,
    paths: Paths = None,
    set_aside: SetAside = False,
    as_json: Json = False,
    csv: Csv = None,
    parquet: Parquet = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the sensitivities of CVA, DVA and FVA by netting set and for the book, and their hedges."""
    import pandas as pd

    import simcal
    from simcal.analyses.sensitivities import KINDS
    from simcal.analyses.stored import StoredRun
    from simcal.cli import terminal
    from simcal.formats.results import write_tables
    from simcal.simulation.executor import thread_pool

    refuse_existing(out, overwrite)
    output = Output("risk", as_json, csv, parquet, overwrite)
    with terminal.telling_of_compilation():
        file, run = book = open_book(start, set_aside, scenario)
        assert file.portfolio
        if run is not None:  # the hedges must be those of the book that was reported
            StoredRun(run, file.scenario, file.portfolio, file.calibrator)
        with working(workers, scheduler, file) as bars, thread_pool() as pool:
            valuation = simcal.Valuation(file.portfolio, file.scenario, file.calibrator, pilot=False)
            kinds = names_in(factors) or KINDS
            options = {"map": pool.map, "factors": kinds, "progress": bars("dates")}
            found = simcal.cva_sensitivities(valuation, paths or book.paths, **options)
            table, totals, hedges = found.table_of(kinds), found.totals_of(kinds), found.hedges_of(kinds)
    if out:
        beside = out.with_stem(f"{out.stem}_set_aside")
        write_tables({out: table} | ({beside: pd.DataFrame(file.set_aside)} if file.set_aside else {}))

    def show() -> None:
        by_set = {f"Netting set {name}": rows for name, rows in table.groupby("netting_set", sort=False)}
        for title, rows in (by_set | ({"The book": totals} if len(by_set) > 1 else {})).items():
            _print_figures(f"{title}, per unit of each factor", rows, ["factor"], _ADJUSTMENTS)
        if len(hedges):
            per_bp = {f"{key}_per_bp": f"{title} per bp" for key, title in _ADJUSTMENTS.items()}
            title = "Hedges of CVA: protection to buy, and swaps on which to pay fixed"
            _print_figures(
                title, hedges, ["instrument", "name", "maturity"], {"notional": "notional"} | per_bp
            )

    tables = {"by_netting_set_factor": table, "totals": totals, "by_hedge": hedges}
    facts = {"sensitivities": table, "totals": totals, "hedges": hedges}
    output.finish(
        file.set_aside, lambda: tables, lambda: {k: x.to_dict("records") for k, x in facts.items()}, show
    )
    end(file.set_aside)


def whatif(
    store: Annotated[str, Argument(metavar="RUN.zarr", help="A stored run with a portfolio.")],
    trades: Annotated[Path | None, Argument(help="New trades. One with a known id replaces the old.")] = None,
    unwind: Annotated[str, Option(metavar="A,B", help="The ids of trades to take out.")] = "",
    scenario: Moved = None,
    as_json: Json = False,
    csv: Csv = None,
    parquet: Parquet = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Show what new or unwound trades change, and their charge. The rest of the book is not valued again."""
    import simcal
    from simcal.cli import terminal
    from simcal.formats.scenario.request import read_request
    from simcal.report.what_if import what_if_tables

    output = Output("whatif", as_json, csv, parquet, overwrite)
    with terminal.telling_of_compilation():
        run, path = open_stored(store, scenario)
        request = read_request(run, path, trades, [id.strip() for id in unwind.split(",") if id.strip()])
        for id, event in request.events.items():
            terminal.note(f"By the past fixings, {id} is {event}.")
        real = request.file.real_world if "real_world_limit_usage" in run else None
        with working(workers, scheduler) as bars:
            table = simcal.what_if(
                run,
                request.file.scenario,
                request.trades,
                portfolio=request.file.portfolio,
                calibrator=request.file.calibrator,
                netting_sets=request.netting_sets,
                unwind=request.unwind,
                real_world=real and real.scenario,
                progress=bars("paths"),
            )
    for name, reason in zip(table.attrs["revalued"], table.attrs["reasons"], strict=True):
        terminal.note(f"All of netting set {name} was valued again, since {reason}.")

    def show() -> None:
        for each in what_if_tables(table, "+-"):
            terminal.print_table(*each)

    output.finish_with(table, request.set_aside, show)


def var(
    start: Start,
    days: Annotated[float, Option(help="The horizon, in calendar days.")] = 14,
    quantile: Annotated[float, Option(help="Of the loss.")] = 0.99,
    scenario: Moved = None,
    paths: Paths = None,
    set_aside: SetAside = False,
    as_json: Json = False,
    csv: Csv = None,
    parquet: Parquet = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the book's value at risk and expected shortfall, with recalibration."""
    import simcal
    from simcal.cli import terminal

    output = Output("var", as_json, csv, parquet, overwrite)
    with terminal.telling_of_compilation():
        book = open_book(start, set_aside, scenario)
        file = book.file.real_world or book.file
        given = {"portfolio": file.portfolio, "calibrator": file.calibrator, "quantile": quantile}
        with working(workers, scheduler) as bars:
            table = simcal.value_at_risk(
                file.scenario, paths or book.paths, days=days, **given, progress=bars("paths")
            )
    columns = {"netting set": ["whole book", *table["netting_set"].values.tolist()]}
    for title, name in (("value at risk", "var"), ("expected shortfall", "es")):
        both = ([table[f"total_{each}"].item(), *table[each].values] for each in (name, f"{name}_error"))
        columns[title] = _amounts(*both)
    caption = f"Loss over {days:g} days at {100 * quantile:g}%"
    output.finish_with(table, file.set_aside, lambda: terminal.print_table(caption, columns))


def explain(
    old: Annotated[str, Argument(help="The earlier scenario file, or a stored run of it.")],
    new: Annotated[str, Argument(help="The later one.")],
    paths: Paths = None,
    set_aside: SetAside = False,
    as_json: Json = False,
    csv: Csv = None,
    parquet: Parquet = None,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Split the change in XVA between two days into time, spot, trades, vol, rates and credit."""
    import simcal
    from simcal.cli import terminal

    output = Output("explain", as_json, csv, parquet, overwrite)
    with terminal.telling_of_compilation():
        first, last = (open_book(each, set_aside) for each in (old, new))
        paths = paths or last.paths
        runs = {"old_run": first.run_on(paths), "new_run": last.run_on(paths)}
        with working(workers, scheduler, last.file) as bars:
            table = simcal.explain(first.file, last.file, paths, **runs, progress=bars)
    columns = {"": ["old", *table["part"].values.tolist(), "new"]}
    for name in (name for name in ("cva", "dva", "fva", "mva") if table[f"new_{name}"].notnull().any()):
        total = "total_change" if name == "cva" else f"total_{name}_change"
        before, after = (_amounts([float(table[f"{day}_{name}"].sum())]) for day in ("old", "new"))
        columns[name.upper()] = before + _amounts(table[total].values, table[f"{total}_error"].values) + after
    set_aside_once = list(dict.fromkeys([*first.file.set_aside, *last.file.set_aside]))
    caption = "The book's XVA; --json has each netting set"
    output.finish_with(table, set_aside_once, lambda: terminal.print_table(caption, columns))
