import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray as xr
from programs import rough_pricing
from small_scenario import SCENARIO

import simcal as sc

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and limits")


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "simcal", *arguments], env=ENVIRONMENT, **pipes, **options)


def test_help_imports_nothing_heavy():
    code = "import sys, simcal.cli.main; print({'numpy', 'numba', 'xarray', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "set()\n"


@pytest.mark.slow
def test_from_init_to_a_report(simcal):
    simcal("init", "new/mine.toml")
    assert "exists already" in simcal("init", "new/mine.toml", fails=True)
    assert all("enerated" in file.read_text().splitlines()[0] for file in Path("new").iterdir())
    with rough_pricing():
        text = simcal("run", "new/mine.toml", "--out", "run.zarr", "--paths", 100, "--monitor", 2)
    run = sc.open_run("run.zarr")
    assert "2,400 nodes" in text
    assert float(re.match(r"Book in EUR: CVA ([\d.,]+)", text)[1].replace(",", "")) == pytest.approx(
        run.cva.values.sum(), rel=0.01
    )
    assert not re.search(r"\de[-+]\d", text)
    assert run.params.notnull().all()
    assert run.excess_error.mean() < 2
    assert run.calibrator.values.tolist() == ["direct", "solver"]
    assert np.sqrt(((run.quote_model_vol - run.quote_vol) ** 2).mean()) < 0.005
    simcal("report", "run.zarr", "--out", "report.html")
    assert "Fund" in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_cube_from_a_run_gives_the_runs_exposure(simcal):
    text = simcal("run", "small.toml", "--out", "run.zarr", "--cube", "cube.csv")
    assert "[/b]:smile:" in text
    assert "cube.csv exists" in simcal("run", "small.toml", "--cube", "cube.csv", fails=True)
    simcal("exposure", "cube.csv", "--out", "ore", "--counterparty", 0.02, 0.4)
    (report,) = Path("ore").glob("exposure_nettingset_*.csv")
    epe = np.genfromtxt(report, delimiter=",", skip_header=1, usecols=3)
    np.testing.assert_allclose(epe, sc.open_run("run.zarr").epe[0], rtol=1e-10)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.slow
def test_json_is_all_that_a_run_prints(simcal):
    facts = strict_json(simcal("run", "small.toml", "--json", "--out", "run.zarr", "--cube", "cube.csv"))
    cva = sc.open_run("run.zarr").cva.values.item()
    assert facts["total"]["cva"] == facts["netting_sets"]["[/b]:smile:"]["cva"] == cva
    assert facts["status"] == {"good": 80}
    assert strict_json(simcal("exposure", "cube.csv", "--out", "ore", "--json"))["total"] == {
        "value": pytest.approx(facts["total"]["value"])
    }


@pytest.mark.slow
def test_the_summary_says_what_needs_attention(simcal):
    Path("small.toml").write_text(SCENARIO.replace("chunk_size = 16", "").replace("solver", "direct"))
    assert "Use more paths" in simcal("run", "small.toml", "--paths", 8)
    text = simcal("run", "small.toml", "--paths", 2048)
    assert "Use more paths" not in text
    assert "kappa" not in text
    assert "kappa" in simcal("run", "small.toml", "--verbose")


@pytest.mark.slow
def test_progress_is_plain_lines_when_piped(simcal):
    notes = simcal("run", "small.toml", notes=True)
    assert "Simulating: 100%\n" in notes
    assert notes.isascii()


@pytest.mark.slow
def test_compare_freezes_the_smile_of_vanillas_and_reaches_the_report(simcal):
    Path("table.json").write_text(text := simcal("compare", "small.toml", "--json"), "utf-16")
    table = strict_json(text)
    assert list(table["cva"]) == ["solver", "direct", "frozen", "scenario model"]
    assert table["cva_gap"]["direct"] == 0 != table["cva_gap"]["frozen"]
    assert table["fit_error"]["direct"] < 0.001 < table["fit_error"]["frozen"]
    simcal("run", "small.toml", "--out", "run.zarr")
    simcal("report", "run.zarr", "--out", "report.html", "--include", "table.json")
    assert "error in CVA" in Path("report.html").read_text("utf-8")
    assert "as the --json output" in simcal(
        "report", "run.zarr", "--out", "a.html", "--include", "small.toml", fails=True
    )
    assert re.search(r"scenario model +0\.\d+ \+- ", printed := simcal("compare", "small.toml"))
    assert re.search(r"^direct .* \+0\.0% *$", printed, re.MULTILINE)  # an exact PFE is not a missing one


@pytest.mark.slow
def test_a_report_includes_greeks_and_other_commands_results(simcal):
    Path("small.toml").write_text(SCENARIO.replace("solver", "direct") + "[stresses.crash]\nspot = -0.3")
    simcal("run", "small.toml", "--out", "run.zarr", "--keep", "delta,vega")
    commands = {"stress": [], "var": ["--paths", 100], "explain": ["small.toml"]}
    commands["risk"] = ["--factors", "spot"]
    for name, more in commands.items():
        Path(name).write_text(simcal(name, "small.toml", *more, "--json"))
    simcal("report", "run.zarr", "--out", "report.html", *(f"--include={name}" for name in commands))
    page = Path("report.html").read_text("utf-8")
    stressed = strict_json(Path("stress").read_text())["data_vars"]["peak_pfe"]["data"][1][0]
    for text in (
        f">{stressed:#.4g}<",
        "14 days at 99%",
        "total CVA change",
        ">spot underlying<",
        ": delta<",
        ": vega<",
    ):
        assert text in page


@pytest.mark.parametrize(
    ("name", "count", "error", "params", "selection"),
    [
        (
            "dax_20020705",
            104,
            (177.24e-4 / 104) ** 0.5,
            [0.19566, 15.663, 0.074591, 3.3620, -0.51149],
            ["--all-quotes"],
        ),
        (
            "spx_implied_vol_20230215",
            2907,
            35.1e-4,
            [0.03075, 1.583, 0.06484, 0.7489, -0.7180],
            ["--expiries", "0.08", "2.1", "--z", "-2.5", "1.5"],
        ),
    ],
)
def test_calibrate_reaches_the_best_heston_fit(simcal, shared, name, count, error, params, selection):
    file = shared / "market" / f"{name}.csv"
    fit = json.loads(simcal("calibrate", file, "--model", "heston", "--json", *selection))
    assert fit["quotes"] == count
    assert fit["fit_error"] == pytest.approx(error, abs=0.05e-4)
    assert list(fit["params"].values()) == pytest.approx(params, rel=1e-3)
    text = simcal("calibrate", file)
    assert "Filter: z -2.5 to 1.5" in text
    assert "Past the last" in text


def test_the_filter_can_be_changed(simcal):
    simcal("init")
    fit = json.loads(
        simcal(
            "calibrate",
            "example_quotes.csv",
            "--expiries",
            0.3,
            1,
            "--z",
            -1,
            1,
            "--fix",
            "kappa=2",
            "--json",
        )
    )
    assert fit["filter"] == "expiries 0.3 to 1, z -1 to 1"
    assert fit["params"]["kappa"] == 2
    assert fit["quotes"] + sum(fit["left_out"].values()) == 100
    assert len(fit["left_out"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.toml"], "cannot read absent.toml"),
        (["run", "small.toml", "--out", "small.toml"], "not a simcal run"),
        (["run", "small.toml", "--out", "small.toml/run"], "Not a directory"),
        (["run", "small.toml", "--out", "run", "--keep", "parms"], "must be one of 'spot'"),
        (["compare", "small.toml", "--calibrators", "fast"], "must be one of 'direct'"),
        (["calibrate", "small.toml", "--model", "sabr"], "must be one of 'heston'"),
        (["report", "absent.zarr", "--out", "report.html"], "there is no run at absent.zarr"),
    ],
)
def test_errors_are_messages(simcal, arguments, message):
    assert message in simcal(*arguments, fails=True)


def test_compiling_is_announced_once(capsys):
    import numba

    from simcal.cli.terminal import telling_of_compilation

    with telling_of_compilation():
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
    assert capsys.readouterr().err.count("Compiling") == 1


@pytest.mark.slow
@posix
@pytest.mark.parametrize("cluster", [[], ["--workers", "2"]])
def test_ctrl_c_leaves_a_message_and_a_store_that_resumes(simcal, cluster):
    arguments = ["run", "small.toml", "--paths", "1280", "--out", "run.zarr", "--keep", "params"]
    # A shell's background jobs ignore Ctrl-C, and their children inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start(*arguments, *cluster, start_new_session=True, preexec_fn=listen) as process:
        while process.poll() is None and not Path("run.zarr/blocks/1.zst").exists():
            time.sleep(0.005)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        listening = {c.laddr.ip for each in family for c in each.net_connections() if c.status == "LISTEN"}
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]
    assert listening == ({"127.0.0.1"} if cluster else set())
    assert process.returncode == 130
    assert "the same command resumes" in errors
    assert "Traceback" not in errors
    assert not Path("run.zarr/zarr.json").exists()
    simcal(*arguments)
    expected = sc.read_scenario("small.toml").simulate().params
    xr.testing.assert_equal(sc.open_run("run.zarr").params[:40], expected)


@pytest.mark.slow
@posix
def test_a_failed_write_leaves_a_message_and_a_store_that_resumes(simcal):
    import resource

    arguments = ["run", "small.toml", "--out", "run.zarr"]
    with start(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    ) as process:
        errors = process.communicate()[1]
    assert process.returncode == 1
    assert re.search("Error: cannot write .*implied_vol.* resumes", errors)
    assert "Traceback" not in errors
    assert "already" not in simcal(*arguments, notes=True)
    assert "held 100% of this run already" in simcal(*arguments, notes=True)


@pytest.mark.slow
@posix
@pytest.mark.parametrize(("script", "outcome"), [("runs_kills", "identical"), ("runs_scaling", "Ten times")])
def test_benchmarks_at_a_small_size(script, outcome):
    command = [sys.executable, ROOT / "examples" / "benchmarks" / f"{script}.py", "--small"]
    assert outcome in subprocess.check_output(command, env=ENVIRONMENT, text=True)


@pytest.mark.slow
def test_whatif_equals_a_full_run_and_risk_writes_its_table(simcal):
    simcal("run", "small.toml", "--out", "run.zarr")
    Path("new.csv").write_text("id,type,expiry,strike,netting_set\ncall,call,0.7,105,[/b]:smile:\n")
    found = json.loads(simcal("whatif", "run.zarr", "new.csv", "--json"))["data_vars"]["cva"]["data"]
    Path("more.toml").write_text(SCENARIO.replace("[portfolio]", '[portfolio]\nfile = "new.csv"'))
    before, after = (
        sc.open_run("run.zarr").cva.values[0],
        sc.read_scenario("more.toml").simulate().cva.values[0],
    )
    np.testing.assert_allclose(np.ravel(found), [before, after, after - before], rtol=1e-7)  # of float32 rows
    assert re.search(r"after +0\b", simcal("whatif", "run.zarr", "--unwind", "put"))
    assert "differs from this scenario in portfolio" in simcal(
        "whatif", "run.zarr", "new.csv", "--scenario", "more.toml", fails=True
    )
    shown = simcal("risk", "small.toml", "--factors", "spot,credit", "--out", "risk.csv")
    assert re.search(r"(?s)spot underlying.*Hedges of CVA.*cds +\S+ +\S+Y", shown)
    assert Path("risk.csv").read_text().startswith("netting_set,factor,kind,name,tenor,cva,cva_error")


@pytest.mark.slow
def test_whatif_rolls_its_trades_with_the_books_past_fixings(simcal):
    Path("closes.csv").write_text("date,SPX\n2024-12-30,100\n2024-12-31,69\n2025-01-01,100\n")
    head, row = "id,type,start,expiry,strike,option,kind,barrier,netting_set\n", "{},barrier,2024-12-30"
    row += ",2025-06-16,100,put,down-and-{},70,[/b]:smile:\n"
    Path("book.csv").write_text(head + row.format("in", "in"))
    Path("out.csv").write_text(head + row.format("in", "out"))
    text = SCENARIO.replace("[portfolio]", '[portfolio]\nfile = "book.csv"\nfixings = "closes.csv"')
    Path("rolled.toml").write_text(text.replace('calibrator.name = "solver"', 'underlying = "SPX"'))
    simcal("run", "rolled.toml", "--out", "run.zarr")

    def cva(*arguments):
        return np.ravel(
            json.loads(simcal("whatif", "run.zarr", *arguments, "--json"))["data_vars"]["cva"]["data"]
        )

    before, after, _ = cva("book.csv")
    assert after == pytest.approx(before, rel=1e-6)
    assert cva("out.csv").tolist() == cva("--unwind", "in").tolist()
    assert "in is knocked out" in simcal("whatif", "run.zarr", "out.csv", notes=True)
