"""Runs programs one after another in one process, which imports and loads the kernels only once."""

import contextlib
import io
import os
import sys
import types
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
SPARED = (
    "simcal.cli.terminal._Compiling._use_spare_cores",  # the test workers leave none
    "matplotlib.layout_engine.ConstrainedLayoutEngine.execute",  # figures are still drawn, but once
)
"""Work that commands and programs skip here. tests/cli/test_precompile.py and tests/report/ do it."""

SAMPLES = {
    "simcal.scenarios.rate_variance._PATHS": 1024,
    "simcal.scenarios.particles.PARTICLES": 2048,
    "simcal.scenarios.leverage_fit.PARTICLES": 2048,
    "simcal.simulation.layout.SAMPLE_PATHS": 1024,
    "simcal.pricing.regression.contracts._VALUE_NODES": 64,
    "simcal.calibration.timing._TIMED_SECONDS": 0.02,
}
"""Smaller sizes for work that does not fall with a run's paths."""


def nothing(*_):
    pass


def start():
    folders = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "startup")))
    os.environ.update(PYTHONPATH=folders, MPLBACKEND="agg")
    import startup.sitecustomize  # noqa: F401

    for name in SPARED:
        mock.patch(name, nothing).start()


@contextlib.contextmanager
def small_samples():
    with contextlib.ExitStack() as stack:
        for name, size in SAMPLES.items():
            stack.enter_context(mock.patch(name, size))
        yield


def run_source(folder, source, file=None, arguments=(), main=None):
    """Run Python source as the main module, and return what it printed.

    Without a file it runs as under `python -c`, so that the workers of a dask cluster do not run it again.
    """
    main = main or types.ModuleType("__main__")
    if file:
        main.__file__ = str(file)
    earlier, sys.modules["__main__"] = sys.modules["__main__"], main
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch.object(sys, "argv", [str(file or "-c"), *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(file.parent if file else folder), *sys.path]),
    ):
        try:
            exec(compile(source, sys.argv[0], "exec"), vars(main))
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(f"the program ended with {ending.code}") from None
        finally:
            sys.modules["__main__"] = earlier
    return printed.getvalue()


def run_file(folder, file, *arguments):
    return run_source(folder, file.read_text("utf-8"), file, arguments)


@contextlib.contextmanager
def rough_pricing():
    """Use the least regressions by default. Their cost does not fall with a run's paths."""
    import simcal as sc

    rough = vars(sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12))
    with (
        mock.patch.object(sc.Pricing.__init__, "__defaults__", tuple(rough.values())),
        mock.patch.dict(vars(sc.Portfolio.pricing), rough),
    ):
        yield


def blank_pictures():
    """Make a report's plots, but leave out their rendering, which takes most of its time."""
    from matplotlib.figure import Figure

    class Blank(Figure):
        def savefig(self, *_, **__):
            pass

    return mock.patch("simcal.report.html.Figure", Blank)


def run_source_roughly(*arguments):
    with rough_pricing(), small_samples(), blank_pictures():
        return run_source(*arguments)


def run_roughly(folder, file, *arguments):
    return run_source_roughly(folder, file.read_text("utf-8"), file, arguments)
