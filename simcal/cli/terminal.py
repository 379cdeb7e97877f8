"""Results go to standard output, and progress to standard error. Users' names are never read as markup."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from numba.core import event
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from simcal.cli.escapes import visible
from simcal.simulation.executor import local_threads, showing_stages

_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
_SECONDS_BETWEEN_LINES = 5


def note(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def print_table(title: str, columns: Mapping[str, Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, column in enumerate(columns):
        table.add_column(visible(column), justify="right" if i else "left", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(visible, row))
    print(f"\n{title}")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 250
    Console(width=width, color_system=None, **_PLAIN).print(table)


def print_json(facts: Any) -> None:
    """Print strict JSON: NumPy values become plain ones, and what is not finite becomes null."""
    loose = json.dumps(facts, default=lambda value: value.tolist())
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2))


class _Compiling(event.Listener):
    def __init__(self, processes: contextlib.ExitStack) -> None:
        self._processes, self._has_told, self._has_help = processes, False, False

    def on_start(self, compiling: event.Event) -> None:
        if not self._has_told:
            self._has_told = True
            note("Compiling for this machine. That takes about a minute, and is kept for later runs.")
        # A user's own kernel is compiled in every run, and says nothing about simcal's.
        if not self._has_help and compiling.data["dispatcher"].__module__.startswith("simcal."):
            self._has_help = True
            self._use_spare_cores()

    def _use_spare_cores(self) -> None:
        from simcal.cli import precompile

        count, quiet = min(local_threads() - 1, len(precompile.STAGES)), subprocess.DEVNULL
        for number in range(count):
            # Without -P, files in the user's working folder could stand in for libraries.
            command = [sys.executable, "-P", "-m", precompile.__name__, str(number), str(count)]
            process = self._processes.enter_context(subprocess.Popen(command, stdout=quiet, stderr=quiet))
            self._processes.callback(process.kill)  # the cache takes a kernel whole or not at all

    def on_end(self, _: event.Event) -> None:
        pass


@contextlib.contextmanager
def telling_of_compilation() -> Iterator[None]:
    """Inside it, the first kernel that is compiled brings a note, and spare cores compile later ones."""
    with contextlib.ExitStack() as processes, event.install_listener("numba:compile", _Compiling(processes)):
        yield


def _progress_lines(name: str) -> Callable[[int, int], None]:
    """Return a callback that logs a line for each tenth of the work, unless it has just written one."""
    last_time, last_tenth = time.monotonic(), 0

    def update(done: int, total: int) -> None:
        nonlocal last_time, last_tenth
        now, tenth = time.monotonic(), 10 * done // total
        if tenth > last_tenth and (done == total or now - last_time >= _SECONDS_BETWEEN_LINES):
            note(f"{name}: {100 * done // total}%")
            last_time, last_tenth = now, tenth

    return update


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Yield a function that adds a progress bar by name and returns its callback. Stages add their own."""
    if not sys.stderr.isatty():
        with showing_stages(_progress_lines):
            yield _progress_lines
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bars = Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True, **_PLAIN),
        transient=True,
        redirect_stdout=False,
    )

    def add(name: str) -> Callable[[int, int], None]:
        task = bars.add_task(visible(name), total=None)
        return lambda done, total: bars.update(task, completed=done, total=total)

    with bars, showing_stages(add):
        yield add
