import dataclasses

import flat_market
import numpy as np
import pandas as pd
import pytest
from ore_inputs import margin_agreement, xml
from test_ore_exchange import project

import simcal as sc
from simcal.formats.ore.project import Project

pytestmark = pytest.mark.slow


def opened(folder, changes=lambda files: {}):
    files = project()
    csa = margin_agreement("N", 0, 0).replace(">EUR<", ">USD<").replace("EUR-ESTER", "EUR-EURIBOR-3M")
    files["csa"] = xml("NettingSetDefinitions", csa)
    recorded = xml("AggregationScenarioDataIndices", Index="EUR-EURIBOR-3M")
    files["simulation"] = files["simulation"].replace("</Market>", recorded + "</Market>")
    for name, text in (files | changes(files)).items():
        (folder / name).write_text(text)
    try:
        return Project(folder / "ore.xml", folder / "work", folder)
    except sc.InputError as error:
        if "needs ORE's wheel" in str(error):
            pytest.skip("open-source-risk-engine is not installed")
        raise


def test_todays_market_is_the_one_that_ore_built(tmp_path):
    found = opened(tmp_path).todays_market(["A"], ["USDEUR"])
    given = flat_market.markets({"A": ("EUR", 100.0)}, ["USDEUR"])
    for name, vol in (("A", flat_market.EQUITY_VOL), ("USDEUR", flat_market.FX_VOL)):
        np.testing.assert_allclose(found.markets[name].forward([0, 1, 9]), given[name].forward([0, 1, 9]))
        np.testing.assert_allclose(found.markets[name].discount(9), given[name].discount(9))
        np.testing.assert_allclose(found.quotes[name].vol, vol)


def test_ore_reports_on_a_cube_that_is_merged_from_two_runs(tmp_path):
    ours = opened(tmp_path)
    alone = ours.simulate()
    part = ours.revalue(alone.scenarios, ["share"])
    assert (list(alone.cube.trades), part.cube.trades) == (["euros", "share"], {"share": "N"})
    merged = {
        name: 2 * np.stack([getattr(alone.cube, name)[0], getattr(part.cube, name)[0]])
        for name in ("values", "close_outs")
    }
    reports = ours.report(dataclasses.replace(alone.cube, **merged), part)
    once, twice = (pd.read_csv(each / "exposure_nettingset_N.csv") for each in (alone.folder, reports))
    assert once.EPE[1] > 1000
    np.testing.assert_allclose(twice[["EPE", "ENE", "PFE"]], 2 * once[["EPE", "ENE", "PFE"]], atol=0.1)


def test_a_trade_that_ore_cannot_value_is_an_error(tmp_path):
    ours = opened(tmp_path, lambda files: {"portfolioFile": files["portfolioFile"].replace(">A<", ">Z<")})
    with pytest.raises(sc.InputError, match="ORE could not value share"):
        ours.simulate()
