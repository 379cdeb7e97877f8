"""Results go to standard output, and progress to standard error. Users' names are never read as markup."""

import contextlib
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numba.core import event
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, column in enumerate(columns):
        table.add_column(column, justify="right" if i else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    print(f"\n{title}")
    Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 250, **_PLAIN).print(table)


def figure(value: Any, spec: str = ".4g") -> str:
    return format(float(value), spec) if math.isfinite(value) else "-"


def money(value: Any, error: Any = math.nan) -> str:
    spec = ",.0f" if abs(value) >= 1000 else ",.2f" if abs(value) >= 10 else ".4g"
    return figure(value, spec) + (
        f" +- {figure(error, spec.replace('4', '2'))}" if math.isfinite(error) else ""
    )


def duration(seconds: Any) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size or (unit == "us" and seconds >= 0):
            return (
                f"{float(seconds) / size:.3g} {unit}"
                if seconds < 999 * size
                else f"{seconds / size:.0f} {unit}"
            )
    return "-"


class _Compiling(event.Listener):
    told = False

    def on_start(self, _: event.Event) -> None:
        if not self.told:
            self.told = True
            note("Compiling for this machine. That takes up to a minute, and is kept for later runs.")

    def on_end(self, _: event.Event) -> None:
        pass


def telling_of_compilation() -> contextlib.AbstractContextManager[Any]:
    return event.install_listener("numba:compile", _Compiling())


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Gives a function that adds a bar by name and returns its callback."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bars = Progress(
        *columns, TimeRemainingColumn(elapsed_when_finished=True), console=Console(stderr=True, **_PLAIN)
    )

    def add(name: str) -> Callable[[int, int], None]:
        task = bars.add_task(name, total=None)
        return lambda done, total: bars.update(task, completed=done, total=total)

    with bars:
        yield add
