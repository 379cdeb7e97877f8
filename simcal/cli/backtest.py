"""`simcal backtest`: a scenario file's book and model, tested on a history."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simcal.cli.options import Json, ScenarioPath, names_in, refuse_existing

if TYPE_CHECKING:
    import xarray as xr


def backtest(
    scenario: ScenarioPath,
    history: Annotated[Path, Argument(help="Daily quotes or surfaces: one file, or a folder of files.")],
    standard: Annotated[bool, Option("--standard", help="Test the standard books, not the file's.")] = False,
    fit_until: Annotated[
        str | None,
        Option(metavar="DATE", help="Fit history once, up to here. By default it is fitted yearly."),
    ] = None,
    scenarios: Annotated[str, Option(metavar="A,B", help="The kinds to test.")] = "historical,risk-neutral",
    smiles: Annotated[str, Option(metavar="A,B", help="Likewise.")] = "recalibrated,frozen,sticky-strike",
    days: Annotated[int, Option(help="Calendar days of a window.")] = 14,
    quantile: Annotated[float, Option(help="0.99 is 99%.")] = 0.99,
    every: Annotated[int, Option(metavar="N", help="Start a window on every Nth date.")] = 5,
    paths: Annotated[int, Option(metavar="N", help="Paths from each date.")] = 2048,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the result here.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what --plot holds.")] = False,
    as_json: Json = False,
) -> None:
    """Test how often a history's gains exceeded the quantiles of scenarios that started on its dates."""
    import simcal
    from simcal.cli import terminal
    from simcal.formats.scenario import real_world
    from simcal.report.backtest import backtest_tables, backtest_text

    refuse_existing(plot, overwrite)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise simcal.InputError(f"the name of the plot must end in .png, .svg or .pdf, and {plot} does not")
    with terminal.telling_of_compilation():
        file = simcal.read_scenario(scenario)
        book = None if standard else file.portfolio
        read = {each.underlying for each in book.trades} if book else set()
        name = next((each for each in file.scenario.names if each in read), file.scenario.names[0])
        model = file.scenario.models[name]
        reads_model = file.portfolio is not None and file.portfolio.pricing.vanillas == "model"
        with terminal.progress_bars() as bars:
            result = simcal.backtest_history(
                simcal.read_history(history, **real_world.reading_options(file.sections, name, file.folder)),
                portfolio=book,
                market=file.scenario.markets[name],
                scenarios=names_in(scenarios.lower()),
                smiles=names_in(smiles.lower()),
                model=simcal.RoughBergomi if model.real_world else type(model),
                calibrator=file.calibrator if reads_model else None,
                fit_until=fit_until,
                days=days,
                quantile=quantile,
                every=every,
                paths=paths,
                seed=file.scenario.seed,
                splits=real_world.splits_of(file.sections, name),
                progress=bars("dates"),
            )
    if plot:
        _draw(result, plot)
    if as_json:
        dates = result["date"].values.astype("datetime64[D]").astype(str)
        return terminal.print_json(result.assign_coords(date=dates).to_dict())
    print(backtest_text(result))
    for caption, columns in backtest_tables(result):
        terminal.print_table(caption, columns)


def _draw(result: xr.Dataset, path: Path) -> None:
    from matplotlib.figure import Figure

    from simcal.files import whole_file
    from simcal.report.backtest import plot_exceedances, plot_forecasts

    figure = Figure(figsize=(8, 7), layout="constrained")
    rows = figure.add_gridspec(2)
    plot_exceedances(result, figure.add_subfigure(rows[0]).subplots())
    plot_forecasts(result, figure.add_subfigure(rows[1]).subplots())
    with whole_file(path) as draft:
        figure.savefig(draft)
