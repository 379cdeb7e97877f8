import base64
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import simcal as sc
from simcal.report import plots
from simcal.report.numbers import amount, with_error
from simcal.report.studies import study_section

HESTON = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
NAME = '<b>x</b>"$^$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    trade = sc.European(NAME, expiry=1.0, strike=95, option="put", netting_set=NAME)
    book = sc.Portfolio([trade], [sc.NettingSet(NAME, sc.Credit(hazard=0.02, recovery=0.4))])
    path = tmp_path_factory.mktemp("report") / "run.zarr"
    run = sc.simulate(
        HESTON,
        [0.5, 1.0],
        200,
        market=sc.Market(rate=0.02),
        calibrator=sc.Solver(sc.Heston),
        portfolio=book,
        store=path,
    )
    return path, run.compute()


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.slow
def test_the_page_is_self_contained_and_names_stay_text(store, tmp_path):
    path, run = store
    page = Page(sc.write_report(path, tmp_path / "report.html"))
    assert not page.tags & {"b", "script"}
    assert page.texts.count(NAME) == 5  # the netting set in three tables and a caption, and the trade
    assert all(link.startswith(("data:", "#")) for link in page.links)
    images = [base64.b64decode(link.split(",")[1]) for link in page.links if link.startswith("data:image")]
    assert len(images) == 13
    assert not any(re.search(rb'href="[^#]', image) for image in images)
    assert with_error(run.cva.item(), run.cva_error.item()) in page.texts


@pytest.mark.slow
@pytest.mark.parametrize(
    "kept", [["spot"], ["status"], ["implied_vol"], ["params", "day0_params"], ["discount"]]
)
def test_a_run_that_lacks_variables(store, tmp_path, kept):
    page = Page(sc.write_report(store[1][kept], tmp_path / "report.html"))
    pictures = {"spot": 1, "status": 1, "implied_vol": 2, "params": 5, "discount": 0}
    assert sum(link.startswith("data:image") for link in page.links) == pictures[kept[0]]


@pytest.mark.slow
def test_a_lazy_run_far_larger_than_memory_with_two_underlyings(tmp_path):
    models = {NAME: HESTON, "b": HESTON}
    run = sc.simulate(models, [0.01], 2 * 10**8, correlation=np.eye(2))[["spot", "implied_vol"]]
    assert run.nbytes > 10**11
    page = Page(sc.write_report(run, tmp_path / "report.html"))
    assert f"Scenarios: {NAME}" in page.texts
    assert "Fans are quantiles over the first 10,000 paths." in page.texts


@pytest.mark.slow
def test_only_a_report_is_replaced(store, tmp_path):
    run, out = store[1][["discount"]], tmp_path / "report.html"
    assert sc.write_report(run, out).read_bytes() == sc.write_report(run, out).read_bytes()
    out.write_text("mine")
    with pytest.raises(sc.InputError, match="left alone"):
        sc.write_report(run, out)
    assert out.read_text() == "mine"


def test_plots_show_the_runs_figures(store):
    run = store[1]
    median = run.median("path")
    for plot, options, expected in [
        (sc.plot_spot, {}, [100, *median.spot]),
        (sc.plot_param, {"param": "v0"}, [run.day0_params[0], *median.params.sel(param="v0")]),
        (
            sc.plot_atm_vol,
            {},
            100 * np.append(HESTON.implied_vol(0.9, 1), median.implied_vol.sel(expiry=0.9, z=0)),
        ),
        (sc.plot_smiles, {"path": 3, "expiry": 0.1}, 100 * run.implied_vol[3, 0, 0]),
        (sc.plot_exposure, {}, run.pfe[0]),
    ]:
        ax = Figure().subplots()
        assert plot(run, ax, **options) is ax
        np.testing.assert_allclose(ax.lines[0].get_ydata(), expected, rtol=1e-4)
        assert ax.get_xlabel()
        assert "(" in ax.get_ylabel()


def test_the_day0_fit_of_heston_to_itself_is_exact(store, ax):
    market, model = (line.get_ydata() for line in sc.plot_day0_fit(store[1], ax).lines[:2])
    np.testing.assert_allclose(model, market, atol=0.03)


def test_a_rare_status_beyond_the_sample_is_shown(ax):
    status = np.full((2 * plots.MAX_PATHS, 1), sc.Status.GOOD, np.uint8)
    status[-1] = sc.Status.FAILED
    sc.plot_status(xr.Dataset({"status": (("path", "time"), status)}, {"time": [1.0]}), ax)
    assert {line.get_label(): line.get_ydata()[0] for line in ax.lines} == {"good": 99.995, "failed": 0.005}


def test_a_fit_to_quotes(ax):
    strikes = np.array([80, 90, 100, 110, 120])
    vols = HESTON.implied_vol(np.array([[0.5], [1.0]]), strikes / 100)
    fit = sc.Solver(sc.Heston).calibrate(sc.Quotes([[0.5], [1.0]], strikes, 100, vols))
    np.testing.assert_allclose(
        sc.plot_quote_fit(fit, ax).lines[3].get_xydata().T, [strikes / 100, 100 * vols[1]], 1e-3
    )


def test_numbers_have_no_exponent_and_errors_set_the_decimals():
    assert [amount(each) for each in (8.98e-14, -1e-9, 0.00012345, 12.3456, 1.5e9, np.nan)] == [
        *("0", "0", "0.000123", "12.35", "1,500,000,000", "-")
    ]
    assert [with_error(332.614, error) for error in (8.61, 120, 0)] == ["332.6 ± 8.6", "333 ± 120", "332.6"]


def test_a_missing_variable_is_named(store, ax):
    with pytest.raises(sc.InputError, match="no `params`; it has spot"):
        sc.plot_param(store[1][["spot"]], ax, param="v0")


@pytest.mark.slow
def test_a_run_on_a_grid_of_deltas_has_a_report(tmp_path):
    grid = sc.Grid([0.5, 1], delta=[-0.1, -0.25, 0.5, 0.25, 0.1])
    run = sc.simulate(
        sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), [0.5, 1], 32, grid=grid, calibrator=sc.DirectNet(sc.Heston)
    )
    page = sc.write_report(run, tmp_path / "report.html").read_text("utf-8")
    assert "Pricing model against the day-0 surface" in page
    assert sc.plot_atm_vol(run).has_data()


def test_failed_fits_count_on_underlyings_that_are_not_plotted(tmp_path, monkeypatch):
    monkeypatch.setattr("simcal.report.html.MAX_SECTIONS", 1)
    world = dict.fromkeys("AB", sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7))
    run = sc.simulate(world, [0.5], 16, correlation=np.eye(2), calibrator=sc.DirectNet(sc.Heston))
    run = run[["status"]].compute()
    run.status.loc[{"underlying": "B"}] = sc.Status.FAILED
    assert "16 of 32" in sc.write_report(run, tmp_path / "report.html").read_text()


def test_a_selection_that_lacks_part_of_the_exposure_says_so(store, tmp_path):
    page = sc.write_report(store[1][["epe", "cva"]], tmp_path / "report.html").read_text("utf-8")
    assert "Checks that need attention: 1 of 1." in page
    assert "Report the whole run." in page


def test_an_explain_shows_the_old_and_new_totals():
    by_set = {"old_cva": [1, 2], "new_cva": [4, np.nan], "old_dva": [np.nan] * 2, "new_dva": [np.nan] * 2}
    changes = {"change": (("part", "netting_set"), [[3, -2]]), "total_change": ("part", [1])}
    variables = {name: ("netting_set", each) for name, each in by_set.items()} | changes
    *_, tables = study_section(xr.Dataset(variables, {"part": ["spot"], "netting_set": ["a", "b"]}))
    assert tables[0][1] == {"total old CVA": ["3.000"], "total new CVA": ["4.000"]}
    assert tables[2][1]["old CVA"] == ["1.000", "2.000"]
