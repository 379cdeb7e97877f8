import os
from pathlib import Path

import dask
import pytest
from small_scenario import SCENARIO


def test_control_characters_in_names_do_not_reach_the_terminal(simcal):
    Path("small.toml").write_text(
        SCENARIO.replace("[/b]:smile:", "\\u001b[2J\\u009bBank").replace('id = "', 'id = "\\u0007')
    )
    shown = simcal("run", "small.toml", "--verbose") + simcal("run", "\x1b[2Jabsent.toml", fails=True)
    assert all(name in shown for name in (r"\x1b[2J\x9bBank", r"\x07put", r"\x1b[2Jabsent"))
    assert not set(shown) & set("\x1b\x9b\x07")


def test_a_tls_address_without_certificates_names_the_settings(simcal):
    import distributed  # noqa: F401  (if the block below imported it, its defaults would end with that block)

    with dask.config.set({"distributed.comm.tls.ca-file": None}):
        error = simcal("run", "small.toml", "--scheduler", "tls://127.0.0.1:0", fails=True)
    assert "distributed.comm.tls.ca-file" in error


@pytest.mark.parametrize("command", ["init", "run small.toml --cube"])
def test_a_url_never_becomes_a_folder(simcal, command):
    assert "is a URL" in simcal(*command.split(), "memory://bucket/name", fails=True)
    assert os.listdir() == ["small.toml"]


@pytest.mark.slow
def test_a_run_is_stored_at_a_url_and_read_from_there(simcal, monkeypatch):
    monkeypatch.setattr("simcal.report.html._Section.draw", lambda *_, **__: None)
    Path("small.toml").write_text(SCENARIO.partition("calibrator")[0])
    simcal("run", "small.toml", "--out", "memory://commands/run.zarr")
    simcal("report", "memory://commands/run.zarr", "--out", "page.html")
    assert "Simulation report: run.zarr" in Path("page.html").read_text()
    assert sorted(os.listdir()) == ["page.html", "small.toml"]
