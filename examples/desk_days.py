"""Two days of a counterparty desk, from the files in desk/ alone. The results go to the folder desk-results.

Each step is a `simcal` command, which is printed so that it can be typed into a shell.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

from simcal.cli.main import app

INCOMPLETE = 3  # the exit status of a command that set trades aside


def simcal(line: str, status: int = 0) -> None:
    """Run a command as a shell would, but in this process, which spares each one its start-up."""
    print(f"\n$ simcal {line}", flush=True)
    arguments, _, file = line.partition(" > ")
    with contextlib.ExitStack() as stack:
        if file:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(file, "w"))))
        if (ending := app(arguments.split(), standalone_mode=False) or 0) != status:
            sys.exit(f"That ended with status {ending}, and not {status}.")


shutil.copytree(Path(__file__).with_name("desk"), "desk-results", dirs_exist_ok=True)
os.chdir("desk-results")
for scenario in Path().glob("*/scenario.toml") if "--small" in sys.argv else ():
    light = "[portfolio]\npricing = { pilot_paths = 128, inner_paths = 32, inner_steps_per_year = 12 }"
    text = re.sub(r"paths = \d+", "paths = 64\nsteps_per_year = 24", scenario.read_text())
    scenario.write_text(text.replace("[portfolio]", light))

# Monday night: the run, with its limits.
simcal("check monday/scenario.toml")
simcal("run monday/scenario.toml --out monday.zarr --csv monday/tables --overwrite")

# Tuesday, by day: a quote for an old client and a new one, and the hedges.
simcal("whatif monday.zarr request.csv")
simcal("risk monday.zarr --factors spot,credit")

# Tuesday night. The roll takes out L2, which has expired. C1 has been booked, and B3 has a typo.
simcal("check tuesday/scenario.toml --set-aside", INCOMPLETE)
simcal("run tuesday/scenario.toml --set-aside --out tuesday.zarr --overwrite", INCOMPLETE)
simcal("explain monday.zarr tuesday.zarr --json > explain.json", INCOMPLETE)
simcal("report tuesday.zarr --include explain.json --out report.html")
