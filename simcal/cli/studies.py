"""The commands that value a book again after a change: stress, risk, whatif, var and explain."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from simcal.cli.cluster import Scheduler, Workers, cluster
from simcal.cli.options import Json, Paths, ScenarioPath, names_in, refuse_existing


@contextlib.contextmanager
def _opened_book(path: Path, workers: Any, scheduler: Any) -> Iterator[tuple[Any, Any]]:
    """Read a scenario file with a portfolio, and start any cluster. Gives the file and `progress_bars`."""
    from simcal.cli import terminal
    from simcal.errors import InputError
    from simcal.formats.scenario.reader import read_scenario

    with terminal.telling_of_compilation():
        file = read_scenario(path)
        if file.portfolio is None:
            raise InputError(f"{path} needs a [portfolio]")
        with cluster(workers, scheduler), terminal.progress_bars() as bars:
            yield file, bars


def _amounts(values: Any, errors: Any = None) -> list[str]:
    from simcal.report.numbers import with_error

    return [with_error(x, None if errors is None else errors[i], "+-") for i, x in enumerate(values)]


def stress(
    scenario: ScenarioPath,
    paths: Paths = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run the book under each of the file's [stresses], on the same random numbers."""
    import simcal
    from simcal.cli import terminal

    with _opened_book(scenario, workers, scheduler) as (file, bars):
        if not (stresses := file.sections.stresses):
            raise simcal.InputError(
                f"{scenario} has no stresses: add one, such as [stresses.crash] with spot = -0.3"
            )
        book = {"portfolio": file.portfolio, "calibrator": file.calibrator}
        table = simcal.stress(file.scenario, paths or file.paths, stresses, **book, progress=bars)
    if as_json:
        return terminal.print_json(table.to_dict())
    for name in table["netting_set"].values.tolist():
        own = table.sel(netting_set=name)
        columns = {"stress": own["stress"].values.tolist(), "value": _amounts(own["value"].values)}
        columns |= {
            key.upper(): _amounts(own[key].values)
            for key in ("cva", "dva", "fva", "mva")
            if own[key].notnull().any()
        }
        if "CVA" in columns:
            columns["change in CVA"] = _amounts(own["cva_change"].values, own["cva_change_error"].values)
        terminal.print_table(f"Netting set {name}", columns | {"peak PFE": _amounts(own["peak_pfe"].values)})


def risk(
    scenario: ScenarioPath,
    factors: Annotated[
        str | None, Option(metavar="A,B", help="Some of spot, vol, vega, credit, rate and correlation.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write the whole table here.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what --out holds.")] = False,
    paths: Paths = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the sensitivities of CVA, DVA and FVA by netting set, per unit of each factor."""
    import simcal
    from simcal.analyses.sensitivities import KINDS
    from simcal.cli import terminal
    from simcal.formats.table import write_csv
    from simcal.simulation.executor import thread_pool

    refuse_existing(out, overwrite)
    with _opened_book(scenario, workers, scheduler) as (file, bars), thread_pool() as pool:
        valuation = simcal.Valuation(file.portfolio, file.scenario, file.calibrator, pilot=False)
        kinds = names_in(factors) or KINDS
        options = {"map": pool.map, "factors": kinds, "progress": bars("dates")}
        table = simcal.cva_sensitivities(valuation, paths or file.paths, **options).table_of(kinds)
    if out:
        write_csv(table, out)
    if as_json:
        return terminal.print_json({"sensitivities": table.to_dict("records")})
    for name, rows in table.groupby("netting_set", sort=False):
        columns = {"factor": rows["factor"].tolist()}
        for key in (key for key in ("cva", "dva", "fva") if rows[key].notna().any()):
            columns[key.upper()] = _amounts(rows[key].to_numpy(), rows[f"{key}_error"].to_numpy())
        terminal.print_table(f"Netting set {name}, per unit of each factor", columns)


def whatif(
    store: Annotated[Path, Argument(metavar="RUN.zarr", help="A stored run with a portfolio.")],
    trades: Annotated[Path | None, Argument(help="New trades. One with a known id replaces the old.")] = None,
    unwind: Annotated[str, Option(metavar="A,B", help="The ids of trades to take out.")] = "",
    scenario: Annotated[
        Path | None, Option(metavar="FILE", help="The run's scenario file, if it has moved.")
    ] = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Show what new or unwound trades change. The rest of the book is not valued again."""
    import simcal
    from simcal.cli import terminal

    run = simcal.open_run(store, verify=False)
    if not (scenario := scenario or run.attrs.get("scenario_file")):
        raise simcal.InputError(f"{store} names no scenario file with a portfolio: give --scenario")
    with _opened_book(Path(scenario), workers, scheduler) as (file, bars):
        terms = {each.id: each for each in file.netting_sets()}
        new, events = file.further_trades(trades) if trades else ([], {})
        for id, event in events.items():
            terminal.note(f"By the past fixings, {id} is {event}.")
        living = {each.id for each in new}
        ended = [each.id for each in file.portfolio.trades if each.id in events and each.id not in living]
        table = simcal.what_if(
            run,
            file.scenario,
            new,
            portfolio=file.portfolio,
            calibrator=file.calibrator,
            netting_sets=[
                terms.get(id) or simcal.NettingSet(id)
                for id in dict.fromkeys(each.netting_set for each in new)
            ],
            unwind=[id.strip() for id in unwind.split(",") if id.strip()] + ended,
            progress=bars("paths"),
        )
    for name, reason in zip(table.attrs["revalued"], table.attrs["reasons"], strict=True):
        terminal.note(f"All of netting set {name} was valued again, since {reason}.")
    if as_json:
        return terminal.print_json(table.to_dict())
    titles = {"peak_pfe": "peak PFE", "basel_eepe": "EEPE"}
    for name in table["netting_set"].values.tolist():
        own = table.sel(netting_set=name)
        columns = {"": own["case"].values.tolist()}
        for key in (key for key in map(str, own) if own[key].ndim and own[key].notnull().all()):
            error = float(own.get(f"{key}_change_error", math.nan))
            change = _amounts(own[key].values[2:], [error] if math.isfinite(error) else None)
            columns[titles.get(key, key.upper())] = _amounts(own[key].values[:2]) + change
        terminal.print_table(f"Netting set {name}", columns)
        if own["charge"].item():
            upfront, running = _amounts([own["charge"].item(), own["running_charge"].item()])
            print(f"The charge is {upfront} upfront, or {running} a year.")


def var(
    scenario: ScenarioPath,
    days: Annotated[float, Option(help="The horizon, in calendar days.")] = 14,
    quantile: Annotated[float, Option(help="Of the loss.")] = 0.99,
    paths: Paths = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the book's value at risk and expected shortfall, with recalibration."""
    import simcal
    from simcal.cli import terminal

    with _opened_book(scenario, workers, scheduler) as (file, bars):
        file = file.real_world or file
        options = {
            "portfolio": file.portfolio,
            "calibrator": file.calibrator,
            "days": days,
            "quantile": quantile,
        }
        table = simcal.value_at_risk(file.scenario, paths or file.paths, **options, progress=bars("paths"))
    if as_json:
        return terminal.print_json(table.to_dict())
    columns = {"netting set": ["whole book", *table["netting_set"].values.tolist()]}
    for title, name in (("value at risk", "var"), ("expected shortfall", "es")):
        both = ([table[f"total_{each}"].item(), *table[each].values] for each in (name, f"{name}_error"))
        columns[title] = _amounts(*both)
    terminal.print_table(f"Loss over {days:g} days at {100 * quantile:g}%", columns)


def explain(
    old: Annotated[Path, Argument(help="The earlier scenario file.")],
    new: Annotated[Path, Argument(help="The later one.")],
    paths: Paths = None,
    as_json: Json = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Split the change in XVA between two scenario files into time, spot, trades, vol, rates and credit."""
    import simcal
    from simcal.cli import terminal

    with _opened_book(new, workers, scheduler) as (file, bars):
        table = simcal.explain(simcal.read_scenario(old), file, paths, progress=bars)
    if as_json:
        return terminal.print_json(table.to_dict())
    columns = {"": ["old", *table["part"].values.tolist(), "new"]}
    for name in (name for name in ("cva", "dva", "fva", "mva") if table[f"new_{name}"].notnull().any()):
        total = "total_change" if name == "cva" else f"total_{name}_change"
        first, last = (_amounts([float(table[f"{end}_{name}"].sum())]) for end in ("old", "new"))
        columns[name.upper()] = first + _amounts(table[total].values, table[f"{total}_error"].values) + last
    terminal.print_table("The book's XVA; --json has each netting set", columns)
