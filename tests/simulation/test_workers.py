import os
import subprocess
import sys

import pytest
from distributed import LocalCluster
from typer.testing import CliRunner

import simcal as sc
from simcal.cli.main import app

SCENARIO = """paths = 16
times = [1]
model = { name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.04, sigma = 0.5, rho = -0.7 }"""


@pytest.mark.slow
def test_a_worker_with_another_simcal_is_refused_though_it_joins_late(tmp_path):
    (tmp_path / "simcal").mkdir()
    (tmp_path / "simcal" / "__init__.py").write_text('"""Another release."""')
    (tmp_path / "s.toml").write_text(SCENARIO)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += [
            "--no-nanny",
            "--no-dashboard",
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        with subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}
        ) as worker:
            try:
                arguments = ["run", str(tmp_path / "s.toml"), "--scheduler", cluster.scheduler_address]
                error = CliRunner().invoke(app, arguments).exception
            finally:
                worker.kill()
    assert isinstance(error, sc.InputError)
    assert "install the same simcal on every worker" in str(error)
