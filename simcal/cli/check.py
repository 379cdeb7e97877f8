"""simcal check"""

from __future__ import annotations

from simcal.cli.options import ScenarioPath


def check(scenario: ScenarioPath) -> None:
    """Read a scenario file and all that it names, and list every fault. No paths are simulated."""
    from simcal.analyses.check import faults_of_run
    from simcal.cli import terminal
    from simcal.formats.faults import Faults
    from simcal.formats.scenario.reader import read_scenario

    with terminal.telling_of_compilation():
        file = read_scenario(scenario)
        found = faults_of_run(file.scenario, file.portfolio, file.calibrator)
        if real := file.real_world:
            more = faults_of_run(real.scenario, real.portfolio, real.calibrator)
            found += [f"real_world: {each}" for each in more if each not in found]
    Faults(f"{scenario}: {each}" for each in found).refuse()
    for note in file.notes:
        terminal.note(note)
    trades = len(file.portfolio.trades) if file.portfolio else 0
    print(f"No faults in {len(file.scenario.names):,} underlyings and {trades:,} trades.")
