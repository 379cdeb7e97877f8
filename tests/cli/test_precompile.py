import subprocess
import sys

import dask
import numba
import pytest

from simcal.cli import precompile, terminal


@pytest.mark.slow
def test_the_stages_compile_a_runs_largest_kernels():
    from simcal.kernels.levenberg import minimise
    from simcal.risk.exposure.bridge import integrate

    for stage in precompile.STAGES:
        stage()
    assert minimise.signatures
    assert integrate.signatures


@pytest.mark.parametrize(
    ("cores", "module", "shares"),
    [(1, "simcal.x", []), (2, "simcal.x", ["0 1"]), (16, "simcal.x", ["0 3", "1 3", "2 3"]), (16, "own", [])],
)
def test_spare_cores_share_the_stages_and_end_with_the_command(monkeypatch, cores, module, shares):
    started, popen = {}, subprocess.Popen

    def sleeper(command, **options):
        process = popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], **options)
        return started.setdefault(" ".join(command[-2:]), process)

    def one():
        return 1

    one.__module__ = module
    monkeypatch.setitem(sys.modules, module, sys.modules[__name__])
    monkeypatch.setattr(subprocess, "Popen", sleeper)
    with dask.config.set(num_workers=cores), terminal.telling_of_compilation():
        assert numba.njit(one)() == 1
        assert all(each.poll() is None for each in started.values())
    assert list(started) == shares
    assert all(each.poll() is not None for each in started.values())
