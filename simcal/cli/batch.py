"""What the commands of a daily batch share: how they open a book, and how they hand over their results."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

from simcal.cli.cluster import cluster
from simcal.cli.options import refuse_existing

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from simcal.formats.bad_trades import BadTrade
    from simcal.formats.scenario.reader import ScenarioFile
    from simcal.simulation.executor import Progress

INCOMPLETE = 3
"""The exit status of a command that set trades aside. An error is 1, and a wrong use of options 2."""
Start = Annotated[
    str, Argument(metavar="SCENARIO.toml|RUN.zarr", help="A scenario file, or a stored run of one.")
]
SetAside = Annotated[
    bool,
    Option("--set-aside", help=f"Leave out trades that cannot be valued, and end with status {INCOMPLETE}."),
]
Csv = Annotated[Path | None, Option(metavar="DIR", help="Write every table there as CSV.")]
Parquet = Annotated[Path | None, Option(metavar="DIR", help="Write every table there as Parquet.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the files that are there.")]


class Opened(NamedTuple):
    file: ScenarioFile
    run: xr.Dataset | None
    """The stored run that the command started from, if any."""

    def run_on(self, paths: int) -> xr.Dataset | None:
        """Return the stored run, if it has so many paths."""
        return self.run if self.run is not None and self.run.attrs["paths"] == paths else None

    @property
    def paths(self) -> int:
        return self.file.paths if self.run is None else int(self.run.attrs["paths"])


def open_stored(store: str, scenario: Path | None) -> tuple[xr.Dataset, str]:
    """Return a stored run, and the path of the file that made it. That is `scenario`, if it has moved."""
    import simcal

    run = simcal.open_run(store, verify=False)
    if not (path := str(scenario or run.attrs.get("scenario_file", ""))):
        raise simcal.InputError(f"{store} names no scenario file with a portfolio: give --scenario")
    return run, path


def open_book(start: str, set_aside: bool = False, scenario: Path | None = None) -> Opened:
    """Read a scenario file with a portfolio, or else open a stored run and read the file that made it.

    What the run set aside is set aside again.
    """
    import simcal

    run, path = None, os.path.expanduser(start)
    if scenario or not (os.path.isfile(path) or path.lower().endswith(".toml")):
        run, start = open_stored(start, scenario)
        set_aside = set_aside or "set_aside" in run.attrs
    file = simcal.read_scenario(start, set_aside=set_aside)
    if file.portfolio is None:
        raise simcal.InputError(f"{start} needs a [portfolio]")
    return Opened(file, run)


@contextlib.contextmanager
def working(
    workers: int | None, scheduler: str | None, file: ScenarioFile | None = None
) -> Iterator[Callable[[str], Progress]]:
    """Start any cluster, and give `progress_bars`. If a `file`'s run is refused, all its faults are told."""
    from simcal.cli import terminal
    from simcal.errors import InputError

    with cluster(workers, scheduler), terminal.progress_bars() as bars:
        try:
            yield bars
        except InputError:
            if file and not file.set_aside:  # otherwise it has been checked
                file.checked()
            raise


class Output:
    """Hands over a `command`'s result: on the terminal or as JSON, and as tables in the folders given."""

    def __init__(
        self, command: str, as_json: bool, csv: Path | None, parquet: Path | None, overwrite: bool
    ) -> None:
        from simcal.files import user_path

        self._command, self._as_json = command, as_json
        self._folders = {kind: user_path(each) for kind, each in (("csv", csv), ("parquet", parquet)) if each}
        for path in self._written("*"):
            refuse_existing(path, overwrite)

    def _written(self, names: str) -> list[Path]:
        """Return the files in the folders that are named as this command's tables of these `names` are."""
        return [
            path
            for kind, folder in self._folders.items()
            for path in folder.glob(f"{self._command}_{names}.{kind}")
        ]

    def finish(
        self,
        set_aside: Sequence[BadTrade],
        tables: Callable[[], Mapping[str, pd.DataFrame]],
        facts: Callable[[], dict[str, Any]],
        show: Callable[[], None],
    ) -> None:
        """Write the `tables`, and print the `facts` as JSON or else `show` them, with what is set aside."""
        import pandas as pd

        from simcal.cli import terminal
        from simcal.formats.results import write_tables
        from simcal.report.findings import SET_ASIDE, set_aside_columns

        records = [each._asdict() for each in set_aside]
        if self._folders:
            named = {**tables(), **({"set_aside": pd.DataFrame(records)} if records else {})}
            files = {
                folder / f"{self._command}_{name}.{kind}": table
                for kind, folder in self._folders.items()
                for name, table in named.items()
            }
            write_tables(files)
            for path in () if records else self._written("set_aside"):  # an earlier list would mislead
                path.unlink()
            terminal.note(f"Wrote {len(files)} tables to {' and '.join(map(str, self._folders.values()))}")
        if self._as_json:
            terminal.print_json(facts() | ({"set_aside": records} if records else {}))
        else:
            show()
            if records:
                terminal.print_table(SET_ASIDE, set_aside_columns(records))

    def finish_with(self, table: xr.Dataset, set_aside: Sequence[BadTrade], show: Callable[[], None]) -> None:
        """Hand over a result that is one Dataset, and end the command."""
        from simcal.formats.results import tables_of

        self.finish(set_aside, lambda: tables_of(table), table.to_dict, show)
        end(set_aside)


def end(set_aside: Sequence[BadTrade]) -> None:
    """End with the status INCOMPLETE if any trade was set aside."""
    from simcal.cli import terminal

    if set_aside:
        terminal.note(f"The figures are incomplete. Trades set aside: {len(set_aside):,}.")
        raise typer.Exit(INCOMPLETE)
