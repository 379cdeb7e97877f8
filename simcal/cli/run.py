"""simcal run"""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from simcal.cli import batch
from simcal.cli.cluster import Scheduler, Workers
from simcal.cli.options import Json, Paths, ScenarioPath, names_in, refuse_existing


class _ResumedProgress:
    """Passes progress on, and notes the share that the store held at the start."""

    def __init__(self, bar: Callable[[int, int], None]) -> None:
        self.bar = bar
        self.share_at_start: float | None = None

    def __call__(self, done: int, total: int) -> None:
        if self.share_at_start is None:
            self.share_at_start = done / total
        self.bar(done, total)


def run(
    scenario: ScenarioPath,
    out: Annotated[
        str | None,
        Option(metavar="RUN.zarr", help="Store the run in this folder or at this URL, or resume it."),
    ] = None,
    keep: Annotated[
        str | None,
        Option(metavar="A,B", help="The variables to store. By default, all but `value` and Greeks."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the store and files that are there.")
    ] = False,
    paths: Paths = None,
    monitor: Annotated[
        int | None,
        Option(min=0, metavar="PATHS", help="Back-test this many paths against the reference solver."),
    ] = None,
    cube: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write the values as ORE's rawcube.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Also print every check, and the fits in full.")
    ] = False,
    set_aside: batch.SetAside = False,
    as_json: Json = False,
    csv: batch.Csv = None,
    parquet: batch.Parquet = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Simulate a scenario, and recalibrate at every node."""
    from simcal.files import without_password

    shown = without_password(out or "")
    try:
        import dask.threaded

        from simcal.cli import summary, terminal
        from simcal.errors import InputError
        from simcal.formats.scenario.reader import read_scenario

        start = time.perf_counter()
        if keep is not None and out is None:
            raise InputError("--keep needs --out")
        refuse_existing(cube, overwrite)
        output = batch.Output("run", as_json, csv, parquet, overwrite)
        with terminal.telling_of_compilation(), contextlib.ExitStack() as stack:
            file = read_scenario(scenario, set_aside=set_aside)
            kept = file.keep if keep is None else names_in(keep)
            if out is None:
                kept = ["spot", *["params", "fit_error", "status"] * (file.calibrator is not None)]
            if cube:
                if file.portfolio is None or file.scenario.date is None:
                    raise InputError("--cube needs a [portfolio], and a `date` under [market]")
                kept = ["all"] if kept is None else [*kept, "value"]
            monitor = file.monitor if monitor is None else monitor
            file = dataclasses.replace(file, keep=kept, paths=paths or file.paths, monitor=monitor)
            file = file if out else dataclasses.replace(file, what_if=False)
            store = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="simcal-"))
            with batch.working(workers, scheduler, file) as bar:
                progress = _ResumedProgress(bar("Simulating"))
                result = file.simulate(store, overwrite=overwrite, progress=progress)
            if share := progress.share_at_start:
                terminal.note(
                    f"{shown} held {share:.0%} of this run already. --overwrite repeats a finished run."
                )
            # Left to choose, dask would take a third of a second to import distributed.
            stack.enter_context(dask.config.set(scheduler=dask.threaded.get))
            facts = summary.Summary(file, result, time.perf_counter() - start)
            output.finish(file.set_aside, facts.tables, facts.as_dict, lambda: facts.print(verbose))
            if cube:
                from simcal.formats.ore_cube import Cube, write_cube

                write_cube(Cube.of_run(result), cube)
                terminal.note(f"Wrote {cube}")
    except KeyboardInterrupt:
        resume = (
            f"What is done is kept in {shown}: the same command resumes." if out else "Nothing was stored."
        )
        typer.echo(f"Interrupted. {resume}", err=True)
        raise typer.Exit(130) from None
    terminal.note(
        f"\nStored in {shown}. Next: simcal report {shown} --out report.html"
        if out
        else "\nAdd --out RUN.zarr to store the run."
    )
    batch.end(file.set_aside)
