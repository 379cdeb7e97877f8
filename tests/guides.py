"""Follows a tutorial or guide as a reader would: its commands, files and Python, in order, in one folder.

Each page with more than Python has a function here. It supplies the files that the page takes to be the
reader's own, and saves the page's TOML and CSV blocks where the text says.
"""

import contextlib
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import programs
from programs import ROOT

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
GUIDES = {}
RENDERED = {"ore.md"}  # no other test renders the pictures of an ORE project's report


class Page:
    """A page that is being read. Its commands run in this process, at a small size."""

    interpreter = sys.executable

    def __init__(self, name):
        self.name, self.text = name, (ROOT / "docs" / name).read_text("utf-8")
        self.blocks, self.main = BLOCK.findall(self.text), types.ModuleType("__main__")
        self.changes = {}  # what to type in place of the page's words
        self.statuses = {}  # the exit status of a command with these words, where it is not 0

    def follow(self):
        GUIDES.get(self.name, lambda page: None)(self)
        assert self.next_file() is None, "this page's function must use each TOML and text block"

    def next_file(self):
        """Do what the page says up to its next TOML or text block, and return that."""
        while self.blocks:
            if (file := self.next_block()) is not None:
                return file
        return None

    def read_up_to(self, words):
        while words not in self.blocks[0][1]:
            assert self.next_block() is None

    def next_block(self):
        language, code = self.blocks.pop(0)
        if language in ("toml", "text"):
            return code
        if language in ("python", "py"):
            self.python(code)
        else:
            for line in code.splitlines():
                self.type(line)
        return None

    def inline(self, start):
        """Run the command that a sentence of the page gives, with its optional parts."""
        line = re.search(rf"`({start}[^`]*)`", self.text)[1]
        self.type(re.sub(r"[][]", "", line.replace("SCENARIO.toml", "scenario.toml")))

    def type(self, line):
        for old, new in self.changes.items():
            line = line.replace(old, new)
        program, *words = shlex.split(line, comments=True) or [None]
        if program == "cd":
            os.chdir(*words)
        elif program == "pip":
            self.pip(words)
        elif program:
            assert program == "simcal", line
            self.simcal(words, next((status for key, status in self.statuses.items() if key in line), 0))

    def python(self, code):
        programs.run_source(".", code, main=self.main)

    def pip(self, words):
        """The tests' environment has the extras already."""

    def simcal(self, words, status):
        for file in Path().glob("**/*.toml"):
            if not re.search("^steps_per_year", text := file.read_text("utf-8"), re.MULTILINE):
                text = re.sub(r"(?m)^paths = .*", "paths = 128\nsteps_per_year = 24", text)
                text = text.replace('every = "1M"', 'every = "6M"').replace(
                    "\n[quotes]", "\n[quotes]\nanchor = false"
                )
                file.write_text(text, "utf-8")
        words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
        words += self.smaller(words)
        source = f"from simcal.cli.main import app\nassert (app(standalone_mode=False) or 0) == {status}"
        printed = programs.run_source(".", source, None, words)
        if target:
            Path(target).write_text(printed, "utf-8")

    def smaller(self, words):
        if words[0] == "train":
            return ["--steps=10"] if "--files" in words else ["--steps=10", "--examples=300"]
        if words[0] in ("compare", "risk"):
            return ["--paths=32"]
        return ["--every=25", "--paths=256"] if words[0] == "backtest" else []

    def give(self, name, text):
        """Supply a file of the reader's own."""
        Path(name).write_text(text, "utf-8")

    def install(self, source, settings):
        """Install a package of the reader's own, with these lines in its pyproject.toml."""
        Path("my_package.py").write_text(source, "utf-8")
        (details := Path("my_package-1.dist-info")).mkdir()
        (details / "METADATA").write_text("Name: my_package\nVersion: 1\n")
        ((group, points),) = tomllib.loads(settings)["project"]["entry-points"].items()
        (details / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, points.items())]))
        sys.modules.pop("my_package", None)
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def servers(self):
        """Stand in for the reader's bucket and cluster. Other tests use an S3 server and processes."""
        from distributed import LocalCluster

        loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
            self.changes |= {"s3://": "memory://", "tcp://host:8786": cluster.scheduler_address}
            self.changes["--workers 8"] = "--workers 1"
            yield


def follow(folder, name):
    pictures = contextlib.nullcontext() if name in RENDERED else programs.blank_pictures()
    with contextlib.chdir(folder), programs.rough_pricing(), programs.small_samples(), pictures:
        Page(name).follow()


def guide(function):
    GUIDES[function.__name__.replace("_", "-") + ".md"] = function
    return function


HESTON = '{ name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.05, sigma = 0.5, rho = -0.7 }'
HEAD = 'paths = 2048\ntimes = ["6M", "1Y"]\nmarket = { date = 2027-03-01, rate = 0.03, currency = "EUR" }\n'
ONE_INDEX = f"{HEAD}model = {HESTON}\n"
TWO_INDICES = (
    f"{HEAD}correlation = 0.6\nunderlyings.SPX.model = {HESTON}\nunderlyings.SX5E.model = {HESTON}\n"
)
BOOK = """[portfolio]
file = "trades.csv"
funding = { borrowing = 0.01, lending = 0 }
[portfolio.netting_sets.Bank]
counterparty = { hazard = 0.02, recovery = 0.4 }
[portfolio.netting_sets.Fund]
counterparty = { hazard = 0.03, recovery = 0.4 }
"""
TRADES = """id,type,netting_set,underlying,quantity,expiry,strike
OLD1,put,Bank,SX5E,1000,1Y,95
OLD2,call,Bank,SX5E,500,6M,105
OLD3,call,Fund,SPX,800,1Y,100
"""


def give_a_book(page, more=""):
    page.give("trades.csv", TRADES)
    page.give("scenario.toml", TWO_INDICES + BOOK + more)


def give_a_simm_calibration(page):
    from simm_calibration import calibration

    page.give("calibration.xml", calibration())


@guide
def getting_started(page):
    rows = (
        f"2024-03-04,5000,0.04,{expiry},{strike},{0.2 - (strike - 5000) / 20_000}"
        for expiry in ("3M", "6M", "1Y")
        for strike in range(4400, 5800, 200)
    )
    page.give("quotes.csv", "\n".join(["date,spot,rate,expiry,strike,vol", *rows]))
    for name in ("trades.csv", "scenario.toml", "new.csv"):
        text = page.next_file()
        Path(name).write_text(text)


@guide
def comparison(page):
    """It starts from `simcal init`."""


@guide
def ore(page):
    from ore_inputs import parameters

    shutil.copytree(ROOT / "examples" / "ore_project", "examples/ore_project")
    simulation = Path("examples/ore_project/Input/simulation.xml")
    page.give(
        simulation, simulation.read_text().replace("<Samples>1000", "<Samples>64").replace("24,1M", "3,8M")
    )
    page.read_up_to("read_ore_scenarios")

    # The reader runs ORE alone, with the further outputs that the page names.
    outputs = {
        "simulation": {
            "scenariodump": "scenariodump.csv",
            "cubeFile": "cube.csv",
            "aggregationScenarioDataFileName": "scenariodata.csv",
        },
        "xva": {"rawCubeOutputFile": "rawcube.csv"},
    }
    text = Path("Input/ore.xml").read_text()
    for analytic, names in outputs.items():
        tag = f'Analytic type="{analytic}"'
        text = text.replace(f"<{tag}>", parameters(tag, **names).removesuffix("</Analytic>"))
    Path("Input/ore.xml").write_text(text)
    run = "import ORE; p = ORE.Parameters(); p.fromFile('Input/ore.xml'); ORE.OREApp(p, False).run()"
    subprocess.run([page.interpreter, "-c", run], check=True)
    give_a_book(page)


@guide
def daily_batch(page):
    shutil.copytree(ROOT / "examples" / "desk", ".", dirs_exist_ok=True)
    page.statuses = {"--set-aside": 3, "explain monday": 3}


@guide
def large_runs(page):
    page.give("scenario.toml", f'{ONE_INDEX}calibrator.name = "direct"')
    with page.servers():
        assert page.next_file() is None


@guide
def report(page):
    give_a_book(page)


@guide
def greeks(page):
    give_a_book(page)
    page.next_file()  # a formula
    page.inline("simcal risk")


@guide
def simm(page):
    give_a_book(page, page.next_file())
    give_a_simm_calibration(page)
    assert page.next_file() is None
    assert "Risk_EquityVol" in Path("crif.csv").read_text()


@guide
def limits(page):
    from_tables, typed_in = page.next_file(), page.next_file()
    page.give("trades.csv", re.sub("Bank|Fund", "B1", TRADES))
    give_a_simm_calibration(page)
    for portfolio in (from_tables, f'[portfolio]\nfile = "trades.csv"\n{typed_in}'):
        Path("scenario.toml").write_text(TWO_INDICES + portfolio)
        page.type("simcal run scenario.toml")


@guide
def capital(page):
    give_a_book(page, page.next_file())
    page.type("simcal run scenario.toml")


@guide
def pre_deal(page):
    give_a_book(page)
    page.give("request.csv", f"{TRADES.splitlines()[0]}\nNEW,put,Bank,SPX,200,9M,90")


@guide
def stresses(page):
    give_a_book(page, page.next_file())
    page.give("OLD.toml", TWO_INDICES + BOOK)
    page.give("NEW.toml", TWO_INDICES.replace("03-01", "03-02") + BOOK)
    for command in ("stress SCENARIO", "var", "explain"):
        page.inline(f"simcal {command}")


@guide
def history(page):
    from known_history import history, normals

    page.give("spx_history.csv", history(normals(1300, 1)).to_dataframe().to_csv())
    put = '[[portfolio.trades]]\nid = "put"\ntype = "put"\nexpiry = "1Y"\nstrike = 90\n'
    page.give("vanillas.toml", ONE_INDEX + put)
    page.give("scenario.toml", ONE_INDEX + put + page.next_file())
    page.type("simcal run scenario.toml --out run.zarr")


@guide
def writing_a_model(page):
    settings = page.next_file()
    page.install((ROOT / "examples" / "sabr.py").read_text("utf-8"), settings)
    page.give("scenario.toml", HEAD + 'model = { name = "sabr", alpha = 0.2, nu = 0.5, rho = -0.5 }')
    page.type("simcal run scenario.toml")


@guide
def calibrators(page):
    import numpy as np
    import pandas as pd

    import simcal as sc

    page.give("scenario.toml", f'{ONE_INDEX}calibrator.name = "direct"')
    # Only the layout of these two tables is right.
    params = np.random.default_rng(1).uniform([0.02, 1, -0.9, 0.05], [0.1, 2, -0.3, 0.3], (200, 4))
    grid = sc.Grid([0.25, 1], moneyness=[0.9, 1, 1.1])
    vols = {
        f"maturity{t}_strike{k}": params[:, 0] ** 0.5 * k ** (params[:, 1] * params[:, 2] * t ** params[:, 3])
        for t in grid.expiries
        for k in grid.strikes
    }
    page.give(
        "parameters.csv", pd.DataFrame(params, columns=["xi", "eta", "rho", "hurst"]).to_csv(index=False)
    )
    page.give("surfaces.csv", pd.DataFrame(vols).to_csv(index=False))

    settings = page.next_file()
    plug_in = re.search(r"^class ShortVol.*?\n\n\n", page.text, re.MULTILINE | re.DOTALL)[0]
    page.install(f"import simcal as sc\n{plug_in}def make_short_vol(model): return ShortVol()", settings)
    for calibrator in ('name = "short-vol"', 'net = "my.safetensors"'):
        Path("scenario.toml").write_text(f"{ONE_INDEX}[calibrator]\n{calibrator}")
        page.type("simcal run scenario.toml --paths 16")
