"""simcal check"""

from __future__ import annotations

from simcal.cli import batch
from simcal.cli.options import ScenarioPath


def check(scenario: ScenarioPath, set_aside: batch.SetAside = False) -> None:
    """Read a scenario file and all that it names, and list every fault. No paths are simulated."""
    from simcal.cli import terminal
    from simcal.formats.scenario.reader import read_scenario
    from simcal.report.findings import SET_ASIDE, set_aside_columns

    with terminal.telling_of_compilation():
        file = read_scenario(scenario, set_aside=True) if set_aside else read_scenario(scenario).checked()
    for title, text in file.notes.items():
        terminal.note(f"{title}: {text}.")
    trades = len(file.portfolio.trades) if file.portfolio else 0
    counts = {"underlying": len(file.scenario.names), "trade": trades}
    print("No faults in {} and {}.".format(*(f"{n:,} {name}{'s' * (n != 1)}" for name, n in counts.items())))
    if file.set_aside:
        terminal.print_table(SET_ASIDE, set_aside_columns([each._asdict() for each in file.set_aside]))
    batch.end(file.set_aside)
