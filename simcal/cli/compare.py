"""simcal compare"""

from typing import Annotated

from typer import Option

from simcal.cli.cluster import Scheduler, Workers, cluster
from simcal.cli.run import ScenarioPath

_PATHS = 2000


def compare(
    scenario: ScenarioPath,
    calibrators: Annotated[
        str | None, Option(metavar="A,B", help="By default the file's own, direct, solver and frozen.")
    ] = None,
    paths: Annotated[
        int | None, Option(min=1, metavar="N", help=f"By default the scenario's first {_PATHS:,}.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Compare calibrators: time, fit error, CVA and peak PFE."""
    from simcal.cli import summary, terminal
    from simcal.formats.scenario import read_scenario
    from simcal.simulation import comparison

    with terminal.telling_of_compilation():
        file = read_scenario(scenario)
        summary.print_setup(file)
        names = (calibrators or "").replace(",", " ").split() or [
            file.calibrator_name,
            "direct",
            "solver",
            "frozen",
        ]
        entrants, count = {name: file.rival(name) for name in names}, paths or min(file.paths, _PATHS)
        with cluster(workers, scheduler), terminal.progress_bars() as bar:
            table = comparison.compare(file.scenario, count, entrants, portfolio=file.portfolio, progress=bar)
    summary.print_comparison(table, file.paths, len(file.scenario.times))
    if file.portfolio and file.portfolio.pricing.vanillas == "surface":
        print("\nVanillas are read from the surface, so only the other trades feel the calibrator. To change")
        print('that, put pricing = { vanillas = "model" } under [portfolio].')
