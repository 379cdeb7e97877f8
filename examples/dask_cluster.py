"""A run on a dask cluster, streamed to a store. For your own cluster, use Client("tcp://ADDRESS")."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client

import simcal as sc

if __name__ == "__main__":  # the workers import this file
    paths = 1_000 if "--small" in sys.argv else 50_000
    job = {
        "model": sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07),
        "times": np.arange(1, 25) / 12,
        "paths": paths,
        "calibrator": sc.DirectNet(sc.Heston),
    }
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "run.zarr"
        with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            # If this is interrupted, the same call computes only what is missing.
            sc.simulate(**job, store=store, keep=["spot", "params", "status"])
        params = sc.open_run(store).params.compute()

    print(params.sel(time=2).to_pandas().describe().round(3))
    alone = sc.simulate(**job, chunk_size=100).params[:100].compute(scheduler="synchronous")
    print("The same bits as on one thread:", alone.equals(params[:100]))
