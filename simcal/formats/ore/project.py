"""An ORE project, and the runs of ORE's wheel that join it to simcal. Its own files are never changed."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pandas as pd
import xarray as xr

from simcal.errors import InputError
from simcal.files import PathLike, user_path, write_whole
from simcal.formats.fixings import read_ore_fixings
from simcal.formats.ore import engine_cube
from simcal.formats.ore.nodes import Node
from simcal.formats.ore.portfolio import netting_sets_of_trades
from simcal.formats.ore.scenarios import read_ore_scenarios, write_ore_scenarios
from simcal.formats.ore_cube import Cube, read_cube
from simcal.market.calendars import period
from simcal.market.curves import Curve, Market
from simcal.market.dates import DAYS_PER_YEAR
from simcal.market.quotes import Quotes

Settings = Mapping[str, str | Path | None]
"""Changes to an analytic's parameters. None takes one out."""

_CUBE, _SCENARIO_DATA, _DUMP = "cube.csv", "scenariodata.csv", "scenariodump.csv"
# Weekly for a quarter, monthly to five years, and then quarterly to fifty.
_CURVE_DAYS = [*range(7, 91, 7), *range(91, 1826, 30), *range(1826, 18251, 91)]
_EXPIRY_DAYS = [30, 61, 91, 182, 273, 365, 547, 730, 1095, 1461, 1826, 2556, 3650, 4383, 5479, 7305, 10957]
_Z = [-2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]
_OF_DAY_0 = ("npv", "cashflow", "curves")  # the analytics that run with ORE alone, if they are active
_ERRORS_AND_WORSE = "7"  # as ORE's log mask. Its examples log everything, which is slow


class OreError(InputError):
    """ORE failed, and the message names its log."""


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """Give a temporary folder for a `Project`. It is kept only if ORE fails, for the sake of its log."""
    with contextlib.ExitStack() as removal:
        folder = Path(tempfile.mkdtemp(prefix="simcal-ore-"))
        removal.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield folder
        except OreError:
            removal.pop_all()
            raise


class OreRun(NamedTuple):
    """One run of ORE's simulation. `folder` has all that it wrote."""

    folder: Path
    cube: Cube
    scenarios: xr.Dataset


class TodaysMarket(NamedTuple):
    """Day 0 as ORE built it, by underlying. `quotes` are samples of its vol surfaces."""

    markets: dict[str, Market]
    quotes: dict[str, Quotes]


class Project:
    """The project that `ore_xml` describes. Each of ORE's runs gets a folder of its own in `work`.

    As for ORE itself, its paths start from `home`: by default the current folder.
    """

    def __init__(self, ore_xml: PathLike, work: PathLike, home: PathLike = ".") -> None:
        if not importlib.util.find_spec("ORE"):
            raise InputError("running an ORE project needs ORE's wheel: pip install open-source-risk-engine")
        self._root, self._work = Node.of_file(ore_xml, "ORE"), user_path(work).resolve()
        self._home = user_path(home).resolve()
        self._inputs = self._home / self._root.text(_parameter("Setup", "inputPath"))
        for kind in (kind for kind in ("simulation", "xva") if not self._root.has(_analytic(kind))):
            raise InputError(
                f"{ore_xml} has no `{kind}` analytic: give a project that simulates and finds XVA"
            )
        self.date = self._root.date(_parameter("Setup", "asofDate"))
        self.currency = self._root.text(_parameter(_analytic("simulation"), "baseCurrency"))
        self.simulation_file = self._inputs / self._root.text(
            _parameter(_analytic("simulation"), "simulationConfigFile")
        )
        if not self.simulation_file.is_file():
            raise InputError(
                f"{self.simulation_file} is missing: run this from the folder that ORE is run from"
            )
        self._grid = Node.of_file(self.simulation_file, "Simulation").child("Parameters")
        self._check_supported()
        self._portfolio = Element("Portfolio")
        for file in self._files("portfolioFile"):
            self._portfolio.extend(Node.of_file(file, "Portfolio").element.findall("Trade"))
        self.portfolio_file = write_whole(self._work / "portfolio.xml", tostring(self._portfolio))
        self.netting_sets = netting_sets_of_trades(self.portfolio_file)
        """By the id of each trade."""

    def _files(self, parameter: str) -> list[Path]:
        """Return the input files that a parameter lists."""
        listed = self._root.text(_parameter("Setup", parameter))
        return [self._inputs / name.strip() for name in re.split("[,;]", listed)]

    def _check_supported(self) -> None:
        """Refuse the settings under which ORE's cube holds more than each path's values on its dates."""
        for analytic, name in (("simulation", "amc"), ("xva", "dim"), ("xva", "mva")):
            if self._root.flag(_parameter(_analytic(analytic), name)):
                raise InputError(f"simcal's values cannot join ORE's `{name}`: set that parameter to N")
        if self._root.text(_parameter(_analytic("xva"), "mporCashFlowMode"), "BothPay") not in (
            "BothPay",
            "Unspecified",
        ):
            raise InputError("simcal gives ORE no cash flows: set mporCashFlowMode to BothPay")
        if self._grid.has("CloseOutLag") and self._grid.text("MporMode", "StickyDate") != "ActualDate":
            raise InputError(
                "simcal values a close-out on its own date: set MporMode to ActualDate in "
                f"{self.simulation_file}"
            )

    def fixings(self) -> pd.DataFrame:
        """Read the project's past fixings: prices under ORE's names, and term rates under the roll's."""
        return read_ore_fixings(self._files("fixingDataFile"))

    def close_outs(self, dates: np.ndarray) -> np.ndarray:
        """Return the grid's `dates` one close-out lag later. ORE then moves each on to a business day."""
        lag = period("CloseOutLag", self._grid.text("CloseOutLag")) if self._grid.has("CloseOutLag") else None
        return np.array([day + lag for day in dates.tolist()], "datetime64[D]") if lag else dates

    def simulate(self) -> OreRun:
        """Run the project's simulation and XVA on ORE alone, and return its cube and its scenarios."""
        others: dict[str, Settings] = {
            kind: {} for kind in _OF_DAY_0 if self._root.flag(_parameter(_analytic(kind), "active"))
        }
        folder = self._run("ore_alone", {"simulation": _simulation(scenariodump=_DUMP), "xva": {}, **others})
        cube = self._cube_in(folder)
        return OreRun(folder, cube, read_ore_scenarios(folder / _DUMP, self.simulation_file, self.date))

    def todays_market(self, equities: Collection[str], pairs: Collection[str]) -> TodaysMarket:
        """Ask ORE's market for these equities, and for FX rates such as EURUSD in either direction.

        Each `rate` is its currency's discount curve. An equity's `dividend` is what gives ORE's forwards,
        which grow on its own forecasting curve.
        """
        request = {
            "underlyings": dict.fromkeys(equities) | {name: [name[:3], name[3:]] for name in pairs},
            "configuration": self._root.text(_parameter("Markets", "simulation"), "default"),
            "days": _CURVE_DAYS,
            "expiry_days": _EXPIRY_DAYS,
            "z": _Z,
        }
        files = write_whole(self._work / "request.json", json.dumps(request)), self._work / "market.json"
        npv = {"baseCurrency": self.currency, "outputFileName": "npv.csv"}
        self._run("market", {"npv": npv}, arguments=files)
        answer, times = json.loads(files[1].read_text("utf-8")), np.array(_CURVE_DAYS) / DAYS_PER_YEAR
        found = TodaysMarket({}, {})
        for name, each in answer["underlyings"].items():
            discounts = np.array(answer["discounts"][each["currency"]])
            yields = answer["discounts"].get(each["foreign"], discounts * each["forwards"] / each["spot"])
            rate, dividend = (Curve.from_averages(times, -np.log(x) / times) for x in (discounts, yields))
            found.markets[name] = Market(
                each["spot"],
                rate,
                dividend,
                date=self.date,
                currency=each["currency"],
                foreign=each["foreign"],
            )
            if each["quotes"]:
                expiry, strike, forward, vol = np.transpose(each["quotes"])
                found.quotes[name] = Quotes(
                    expiry, strike, forward, vol, spot=each["spot"], date=self.date, underlying=name
                )
        return found

    def revalue(self, scenarios: xr.Dataset, ids: Collection[str]) -> OreRun:
        """Have ORE value some of the trades on changed scenarios. It needs at least one."""
        if not ids or not set(ids) <= self.netting_sets.keys():
            raise InputError("ORE needs at least one trade to value, and only ids of the project's own")
        write_ore_scenarios(scenarios, path := self._work / "scenarios.csv")
        folder = self._run("revalued", {"simulation": _simulation(scenarioFile=path)}, ids)
        return OreRun(folder, self._cube_in(folder), scenarios)

    def report(self, cube: Cube, run: OreRun) -> Path:
        """Have ORE's XVA analytic write its usual reports on `cube`, and return their folder.

        `run` is the one on the same scenarios. It gives the numeraire, and the rates that collateral earns.
        """
        if cube.values.shape[1:] != run.cube.values.shape[1:] or (cube.dates != run.cube.dates).any():
            raise InputError(f"{cube} does not have the dates and paths of ORE's {run.cube}")
        if (cube.close_outs is None) != (run.cube.close_outs is None):
            raise InputError("the cube needs close-out values exactly if ORE's grid has a CloseOutLag")
        engine_cube.write(path := self._work / "merged.csv", cube, engine_cube.grid_of(run.folder / _CUBE))
        xva = {"cubeFile": path, "scenarioFile": run.folder / _SCENARIO_DATA}
        folder = self._run("reports", {"xva": xva}, cube.trades)
        if not (folder / "xva.csv").exists():
            raise _failure(folder, "wrote no xva.csv")
        return folder

    def _cube_in(self, folder: Path) -> Cube:
        """Read a run's cube, which lacks the trades that have matured."""
        if not (folder / _CUBE).exists():
            raise _failure(folder, "wrote no cube")
        cube = read_cube(folder / _CUBE)
        return dataclasses.replace(cube, trades={id: self.netting_sets[id] for id in cube.trades})

    def _run(
        self,
        name: str,
        analytics: Mapping[str, Settings],
        ids: Collection[str] | None = None,
        arguments: Collection[Path] = (),
    ) -> Path:
        """Run only these analytics, on the trades with these ids, and return the folder of the outputs."""
        shutil.rmtree(folder := self._work / name, ignore_errors=True)
        trades = Element("Portfolio")
        trades.extend(each for each in self._portfolio if ids is None or each.get("id", "").strip() in ids)
        portfolio = write_whole(folder / "portfolio.xml", tostring(trades))
        root = copy.deepcopy(self._root.element)
        setup = {"inputPath": self._inputs, "outputPath": folder, "portfolioFile": portfolio}
        _change(root.findall("Setup")[0], setup | {"logFile": "log.txt", "logMask": _ERRORS_AND_WORSE})
        for each in root.iterfind("Analytics/Analytic"):
            _change(each, {"active": "N"})
        for kind, settings in analytics.items():
            if (analytic := root.find(_analytic(kind))) is None:
                analytic = SubElement(root.findall("Analytics")[0], "Analytic", type=kind)
            _change(analytic, {**settings, "active": "Y"})
        command = [sys.executable, "-P", Path(__file__).with_name("wheel.py")]
        command += [write_whole(folder / "ore.xml", tostring(root)), *arguments]
        done = subprocess.run(list(map(str, command)), cwd=self._home, capture_output=True, text=True)
        if done.returncode:
            raise _failure(folder, f"stopped: {''.join(done.stderr.strip().splitlines()[-1:])}")
        # ORE goes on after a trade or its XVA fails, and leaves it out or reports 0.
        if failed := set(re.findall('"name": "tradeId", "value": "([^"]*)"', "".join(_errors(folder)))):
            raise _failure(folder, f"could not value {', '.join(sorted(failed)[:10])}")
        return folder


def reports_in(folder: Path) -> list[Path]:
    """Return a run's reports, without the files that only pass its paths on."""
    return sorted(each for each in folder.glob("*.csv") if each.name not in (_CUBE, _SCENARIO_DATA, _DUMP))


def _analytic(kind: str) -> str:
    return f"Analytics/Analytic[@type='{kind}']"


def _parameter(group: str, name: str) -> str:
    return f"{group}/Parameter[@name='{name}']"


def _simulation(**settings: str | Path) -> Settings:
    return {
        "cubeFile": _CUBE,
        "aggregationScenarioDataFileName": _SCENARIO_DATA,
        "scenariodump": None,
        "storeFlows": None,
    } | settings


def _change(group: Element, settings: Settings) -> None:
    for name, value in settings.items():
        for old in group.findall(_parameter(".", name)):
            group.remove(old)
        if value is not None:
            SubElement(group, "Parameter", name=name).text = str(value)


def _errors(folder: Path) -> list[str]:
    log = folder / "log.txt"
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    return [
        line for line in lines if line.startswith(("ALERT", "CRITICAL", "ERROR")) and '"Warning"' not in line
    ]


def _failure(folder: Path, what: str) -> OreError:
    last = "".join(f"\n  {line.split(' : ', 1)[-1][:400]}" for line in _errors(folder)[-3:])
    return OreError(f"ORE {what}. Its log is {folder / 'log.txt'}{last}")
