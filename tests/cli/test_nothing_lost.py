"""No failed write costs an earlier output, and no damaged store gives a wrong answer."""

import builtins
import errno
import io
import itertools
import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from small_scenario import SCENARIO

import simcal as sc
from simcal.cli.main import main
from simcal.cli.ore import Results

pytestmark = pytest.mark.slow
NO_BOOK = SCENARIO.partition("calibrator")[0].replace("paths = 40", 'paths = 16\nkeep = ["forward"]')
FORWARD = SCENARIO.replace('type = "put"', 'type = "forward"').replace('calibrator.name = "solver"', "")
SIMM = """
[portfolio.netting_sets."[/b]:smile:".collateral]
initial_margin = { simm = "simm.xml", buckets = { underlying = 1 } }
"""
RISK = """<{0}><RiskWeights><Delta><Weight>25</Weight></Delta>{1}</RiskWeights>
<ConcentrationThresholds><Delta><Threshold>10</Threshold></Delta>{1}</ConcentrationThresholds>
<Correlations><IntraBucket><Correlation>0.5</Correlation></IntraBucket></Correlations></{0}>"""
CURRENCIES = '<CurrencyLists><Currency bucket="1">Other</Currency></CurrencyLists>'
SIMM_FILE = f"""<SIMMCalibration>{RISK.format("Equity", "")}{RISK.format("InterestRate", CURRENCIES)}
<RiskClassCorrelations><Correlation>0.1</Correlation></RiskClassCorrelations></SIMMCalibration>"""
CUBE = "#Id,NettingSet,DateIndex,Date,Sample,Depth,Value\na,n,0,2025-01-02,0,0,1\na,n,1,2025-07-02,1,0,{}\n"


def attempt(monkeypatch, command):
    """Return the command's error, or nothing if it succeeds."""
    monkeypatch.setattr(sys, "argv", ["simcal", *command.split()])
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def fail_one_write(patch, count):
    """Fail the file that is opened for writing, or renamed, under `out` after `count` others."""
    steps, real_open, real_replace = itertools.count(), io.open, os.replace

    def is_due(path):
        return not isinstance(path, int) and "out" in Path(path).parts and next(steps) == count

    def failing_open(path, mode="r", *more, **options):
        if set(mode) & set("wax") and is_due(path):
            with real_open(path, mode.replace("t", "").replace("b", "") + "b") as file:
                file.write(b"cut")
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return real_open(path, mode, *more, **options)

    def failing_replace(source, target):
        if is_due(target):
            raise OSError(errno.ENOSPC, "No space left on device", str(source))
        real_replace(source, target)

    patch.setattr(io, "open", failing_open)
    patch.setattr(builtins, "open", failing_open)
    patch.setattr(os, "replace", failing_replace)


def results_without_ore(project, *_):
    """Each attempt would run ORE four times, and none of those runs writes to the output folder."""
    table = pd.DataFrame({"Trade": [project.name]})
    return Results({"xva.csv": project, "ore_alone/xva.csv": project}, table, table, {})


def outputs():
    return {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("earlier", "command"),
    [
        ("", "init out/scenario.toml"),
        ("report a.zarr --out out/a.html", "report b.zarr --out out/a.html"),
        ("run a.toml --cube out/a.csv", "run b.toml --cube out/a.csv --overwrite"),
        ("risk a.toml --factors spot --out out/a", "risk b.toml --factors spot --out out/a --overwrite"),
        ("crif a.toml --out out/a.csv", "crif b.toml --out out/a.csv --overwrite"),
        ("exposure a.csv --out out", "exposure b.csv --out out --overwrite"),
        ("ore a.csv --out out", "ore b.csv --out out --overwrite"),
    ],
    ids=lambda command: command.partition(" ")[0],
)
def test_after_each_failed_write_the_earlier_output_is_whole(simcal, monkeypatch, earlier, command):
    monkeypatch.setattr("simcal.report.html._Section.draw", lambda *_, **__: None)
    monkeypatch.setattr("simcal.cli.ore._results", results_without_ore)
    Path("simm.xml").write_text(SIMM_FILE)
    for name, quantity in (("a", 1), ("b", 2)):
        book = FORWARD.replace("strike = 100", f"strike = 100, quantity = {quantity}")
        Path(f"{name}.toml").write_text(book + SIMM * ("crif" in command))
        Path(f"{name}.csv").write_text(CUBE.format(quantity))
        if "report" in command:
            Path("paths.toml").write_text(NO_BOOK)
            simcal("run", "paths.toml", "--out", f"{name}.zarr")
    if earlier:
        simcal(*earlier.split())
    before = outputs()
    for count in itertools.count():
        with monkeypatch.context() as patch:
            fail_one_write(patch, count)
            if not (error := attempt(patch, command)):
                break
        assert re.match("Error: cannot write .*out.*No space left", error)
        assert outputs() == before
    assert count >= 2
    assert outputs() != before


def test_after_each_failed_write_of_a_store_one_run_is_whole(simcal, monkeypatch):
    runs = []
    for seed in (1, 0):
        Path(f"{seed}.toml").write_text(f"seed = {seed}" + NO_BOOK.replace("forward", "spot"))
        runs.insert(0, sc.read_scenario(f"{seed}.toml").simulate(f"{seed}.zarr").compute())
    for count in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("0.zarr", "out")
        with monkeypatch.context() as patch:
            fail_one_write(patch, count)
            if not (error := attempt(patch, "run 1.toml --out out --overwrite")):
                break
        assert re.match("Error: cannot write .*No space left.*resumes", error)
        has_taken_over = Path("out/replacement.whole").exists()
        assert sc.open_run("out").recipe == runs[has_taken_over].recipe  # which checks every file
    assert count > 20
    assert sc.open_run("out").identical(runs[1])


def test_a_failed_write_leaves_the_earlier_net(tmp_path, monkeypatch):
    """This is all that `simcal train` writes."""
    net = sc.load_net(Path(__file__).parents[1] / "stored" / "net-format-1.safetensors")
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("out/net").write_text("earlier")
    for count in range(2):
        with monkeypatch.context() as patch:
            fail_one_write(patch, count)
            with pytest.raises(sc.InputError, match="No space left"):
                sc.save_net(net, "out/net", overwrite=True)
        assert outputs() == {Path("out/net"): b"earlier"}


@pytest.mark.parametrize(
    "command", ["whatif run new.csv --json", "report run --out out/a.html", "run small.toml --out run --json"]
)
def test_a_command_refuses_each_damaged_file_or_does_not_need_it(simcal, monkeypatch, capsys, command):
    """All files are damaged at once, and each that is refused is mended, so one attempt tests many."""

    def answer():
        return re.sub('"seconds": .*', "", capsys.readouterr().out), outputs()

    # `run` reads every file in one way, so a small store will do. Pictures take most of a report's time.
    book = FORWARD.replace("chunk_size = 16", 'keep = ["spot"]')
    Path("small.toml").write_text(NO_BOOK if command.startswith("run") else book)
    monkeypatch.setattr("simcal.report.html._Section.draw", lambda *_, **__: None)
    Path("new.csv").write_text("id,type,expiry,strike,netting_set\nnew,forward,1,105,[/b]:smile:\n")
    simcal("run", "small.toml", "--out", "run")
    assert not attempt(monkeypatch, command)
    right = answer()
    whole = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    for number, (file, content) in enumerate(sorted(whole.items())):
        flipped = content[:-2] + bytes(byte ^ 8 for byte in content[-2:-1]) + content[-1:]
        file.write_bytes([flipped, content[: len(content) // 2], b""][number % 3])
        if number % 6 == 2 and file.parent != Path("run"):
            file.unlink()
    while error := attempt(monkeypatch, command):
        name = "simcal.json" if "not a simcal run" in error else re.search(r"damaged: (\S+) is", error)[1]
        file = Path(
            "run", name if Path("run", name) in whole else "checksums.json"
        )  # the list may be at fault
        file.write_bytes(whole.pop(file))
    assert answer() == right
    assert len(whole) > 50 or command.startswith("run")  # only `run` vouches for the whole store
