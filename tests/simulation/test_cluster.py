"""On a real local cluster of processes."""

import os
import signal
import uuid

import numpy as np
import pytest
import xarray as xr
from distributed import Client
from stand_ins import HESTON, TIMES, Smoother

import simcal as sc


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as client:
        yield client


class Fatal(Smoother):
    """Kills the worker that it is in, once, on its fifth batch there."""

    def __init__(self, flag):
        super().__init__()
        self.flag, self.home = flag, os.getpid()

    def fit(self, vols, grid, start=None):
        if os.getpid() != self.home and self.fitted > 80 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(vols, grid, start)


class Traveller(Smoother):
    """Leaves a file each time that it is unpickled."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __setstate__(self, state):
        self.__dict__ = state
        (self.folder / uuid.uuid4().hex).touch()


def simulate(calibrator, **options):
    return sc.simulate(HESTON, TIMES, 640, calibrator=calibrator, chunk_size=16, **options)


@pytest.mark.parametrize("stored", [False, True])
def test_a_killed_worker_changes_no_bit(client, tmp_path, stored):
    with client.as_current():
        run = simulate(Fatal(tmp_path / "killed"), store=tmp_path / "run.zarr" if stored else None).compute()
    assert (tmp_path / "killed").exists()
    xr.testing.assert_equal(run.drop_dims("calibrator", errors="ignore"), simulate(Smoother()))


@pytest.mark.parametrize("stored", [False, True])
def test_a_plug_in_does_not_travel_with_each_of_forty_tasks(client, tmp_path, stored):
    (arrivals := tmp_path / "arrivals").mkdir()
    with client.as_current():
        run = simulate(Traveller(arrivals), store=tmp_path / "run.zarr" if stored else None).compute()
    assert np.isfinite(run.params).all()
    assert 1 <= len(list(arrivals.iterdir())) <= 6  # the scheduler, the workers, and dask's own checks
