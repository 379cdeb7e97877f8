import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc
from simcal.calibration.objective import Objective

GRID, PAPER = sc.Grid.of("default"), sc.Grid.of("paper")
HESTON, ROUGH = sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7), sc.RoughBergomi(0.04, 1.9, -0.8, 0.1)


def fit_one(calibrator, vols, grid=GRID):
    return sc.Fit(*(part[0] for part in calibrator.fit(vols[None], grid)))


@given(
    st.floats(0.005, 0.3), st.floats(0.3, 12), st.floats(0.01, 0.3), st.floats(0.1, 3), st.floats(-0.95, 0.6)
)
def test_heston_parameters_come_back(v0, kappa, theta, sigma, rho):
    model = sc.Heston(v0, kappa, theta, sigma, rho)
    fit = fit_one(sc.Solver(sc.Heston), model.surface())
    assert fit.fit_error < 1e-8
    assert fit.params == pytest.approx(model.params, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("curve", ["flat", "piecewise"])
@pytest.mark.parametrize(("kind", "last"), [(sc.RoughBergomi, (0.03, 0.45)), (sc.Bergomi, (0.2, 9))])
@given(data=st.data())
def test_bergomi_surfaces_are_repriced(kind, last, curve, data):
    xi = data.draw(st.lists(st.floats(0.01, 0.16), min_size=8, max_size=8))
    shape = [data.draw(st.floats(*ends)) for ends in ((0.5, 3), (-0.95, -0.1), last)]
    vols = kind(xi[0] if curve == "flat" else sc.Curve(GRID.expiries, xi), *shape).surface()
    solver = sc.Solver(kind, curve=curve)
    fitted = solver.space(GRID.expiries).family.build(fit_one(solver, vols).params)
    assert fitted.surface() == pytest.approx(vols, abs=3e-5)


@pytest.mark.parametrize("weights", [None, "atm", "vega", np.linspace(0, 1, 9)])
def test_the_weighted_best_fit_is_scipys(weights):
    vols = ROUGH.surface()
    ours, theirs = (fit_one(kind(sc.Heston, weights=weights), vols) for kind in (sc.Solver, sc.LeastSquares))
    assert ours.fit_error == pytest.approx(theirs.fit_error, rel=1e-5)
    assert ours.params == pytest.approx(theirs.params, rel=5e-3)


def test_the_fit_error_is_the_weighted_root_mean_square():
    vols, weights = ROUGH.surface(), np.arange(72.0).reshape(8, 9)
    vols[2, 3] = np.nan
    fit = fit_one(sc.Solver(sc.Heston, weights=weights), vols)
    found = sc.Heston(*fit.params).implied_vol(
        np.array(GRID.expiries)[:, None], np.exp(GRID.log_strikes(vols))
    )
    present = ~np.isnan(vols)
    assert fit.fit_error**2 == pytest.approx(
        np.average((found - vols)[present] ** 2, weights=weights[present])
    )


def test_fixed_parameters_and_bounds():
    options = {"fixed": {"kappa": 3}, "bounds": {"rho": (-0.6, 0)}}
    ours, theirs = (
        fit_one(kind(sc.Heston, **options), HESTON.surface()) for kind in (sc.Solver, sc.LeastSquares)
    )
    assert (ours.params[1], ours.params[4], ours.status) == (3, -0.6, sc.Status.AT_BOUND)
    assert ours.fit_error == pytest.approx(theirs.fit_error, rel=1e-5)


@pytest.mark.parametrize("kind", [sc.Heston, sc.RoughBergomi, sc.Bergomi])
@pytest.mark.parametrize("calibrator", [sc.Solver, sc.DirectNet])
def test_a_flat_surface_calibrates(calibrator, kind):
    fit = fit_one(calibrator(kind), np.full(GRID.shape, 0.25))
    assert fit.fit_error < (1e-5 if calibrator is sc.Solver else 5e-4)
    assert fit.status in (sc.Status.GOOD, sc.Status.REPAIRED)
    assert fit.params[0] == pytest.approx(0.0625, rel=0.01)


@pytest.mark.slow
def test_the_surrogate_finds_the_exact_pricers_fit():
    for model, vols in ((sc.Heston, ROUGH.surface()), (sc.RoughBergomi, HESTON.surface())):
        exact, quick = (fit_one(sc.Solver(model, pricer=pricer), vols) for pricer in ("exact", "surrogate"))
        assert quick.fit_error == pytest.approx(exact.fit_error, abs=2e-4)
        assert quick.fit_error != exact.fit_error


def test_the_exact_search_ends_within_a_thousandth_of_a_bp_of_the_best_fit():
    vols, solver = next(sc.Scenario(ROUGH, [1.0]).steps(64)).implied_vol, sc.Solver(sc.Heston)
    best = solver.solve(Objective.on_grid(vols, GRID), solver.space(GRID.expiries), None, 1, tolerance=1e-12)
    assert solver.fit(vols, GRID).fit_error == pytest.approx(best.fit_error, abs=1e-7)


def test_outside_the_surrogates_domain_the_exact_pricer_takes_over():
    model = sc.Heston(0.002, 0.5, 0.004, 2, -0.95)
    fit = fit_one(sc.Solver(sc.Heston, pricer="surrogate"), model.surface())
    assert fit.params == pytest.approx(model.params, rel=1e-4)


@pytest.mark.parametrize(
    ("file", "window", "params", "error"),
    [
        ("dax_20020705.csv", {}, [0.19566, 15.663, 0.074591, 3.3620, -0.51149], (177.24e-4 / 104) ** 0.5),
        (
            "spx_implied_vol_20230215.csv",
            {"expiries": (0.08, 2.1), "z": (-2.5, 1.5)},
            [0.03075, 1.583, 0.06484, 0.7489, -0.718],
            35.15e-4,
        ),
    ],
)
def test_the_best_known_fits_to_market_quotes(shared, file, window, params, error):
    fit = sc.Solver(sc.Heston).calibrate(sc.read_quotes(shared / "market" / file).select(**window))
    assert fit.fit_error <= error
    assert fit.params.values == pytest.approx(params, rel=5e-4)


@pytest.mark.slow
def test_the_rough_fit_to_spx_holds_under_monte_carlo(shared):
    quotes = sc.read_quotes(shared / "market/spx_implied_vol_20230215.csv").select(
        expiries=(0.08, 2.1), z=(-2.5, 1.5)
    )

    def repriced(**options):
        model = sc.fitted_model(sc.Solver(sc.RoughBergomi, curve="piecewise", **options).calibrate(quotes))
        return np.sqrt(
            np.mean((model.monte_carlo(quotes.expiry, quotes.strike / quotes.forward).vol - quotes.vol) ** 2)
        )

    assert repriced() < repriced(pricer="exact", starts=32) + 3e-4


def test_bid_ask_weights_favour_tight_quotes():
    expiry, strike = np.meshgrid([0.3, 1, 2], [80, 90, 100, 110, 120])
    vol, spread = HESTON.implied_vol(expiry, strike / 100), np.full(strike.shape, 1e-3)
    vol[0, 0], spread[0, 0] = vol[0, 0] + 0.05, 1
    quotes = sc.Quotes(expiry, strike, 100, vol, vol - spread / 2, vol + spread / 2)
    assert sc.Solver(sc.Heston, weights="bid-ask").calibrate(quotes).params.values == pytest.approx(
        HESTON.params, 1e-3
    )
    assert sc.Solver(sc.Heston).calibrate(quotes).params.values != pytest.approx(HESTON.params, 0.05)


def test_labelled_surfaces_in_any_order_and_lazily():
    coords = {"expiry": list(PAPER.expiries), "moneyness": list(PAPER.strikes)}
    vols = xr.DataArray(HESTON.surface(PAPER), coords).expand_dims(desk=["a", "b"])
    fit = sc.Solver(sc.Heston).calibrate(vols.transpose()[::-1].chunk(3))
    assert fit.params.chunks
    assert fit.params.sel(param="kappa").values == pytest.approx([1.5, 1.5], 1e-5)
    assert sc.fitted_model(fit.sel(desk="b")).rho == pytest.approx(-0.7)


def test_a_missing_atm_vol_is_interpolated_to_place_the_strikes():
    vols = HESTON.surface()
    vols[3, 5] = vols[6] = np.nan
    assert fit_one(sc.Solver(sc.Heston), vols).params == pytest.approx(HESTON.params, rel=0.01)


def test_a_bergomi_fit_follows_the_limit_on_eta():
    grid = sc.Grid.of("long")
    vols = sc.Heston(0.6, 1.5, 0.04, 1, -0.7).surface(grid)
    fit = fit_one(sc.Solver(sc.RoughBergomi), vols, grid)
    assert fit.status == sc.Status.AT_BOUND
    for hurst in (0.3, 0.4, 0.45, 0.5):
        held = {"fixed": {"hurst": hurst}, "bounds": {"eta": (0, 6 / 10**hurst)}}
        assert fit.fit_error <= fit_one(sc.LeastSquares(sc.RoughBergomi, **held), vols, grid).fit_error + 1e-4


def test_pieces_past_the_last_quote_continue_the_curve():
    vols = ROUGH.surface()
    vols[-2:] = np.nan
    assert fit_one(sc.Solver(sc.RoughBergomi, curve="piecewise"), vols).params[:8] == pytest.approx(
        0.04, 1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"kappa": 5}, "bounds": {"kappa": (1, 2)}}, "kappa in fixed must be .* at most 2"),
        ({"fixed": {"eta": 1}}, "'v0', 'kappa', 'theta', 'sigma', 'rho', not 'eta'"),
        ({"bounds": {"rho": (0.5, -0.5)}}, "rho in bounds must be .* at least 0.5"),
        ({"bounds": {"rho": 0.5}}, r"must be \(low, high\)"),
        ({"weights": "delta"}, "'equal', 'atm', 'vega', 'bid-ask'"),
        ({"weights": [-1] * 9}, "at least 0"),
        ({"weights": [1, 2]}, "must broadcast"),
        ({"weights": "bid-ask"}, "need quotes"),
        ({"curve": "piecewise"}, "no forward variance curve"),
        ({"pricer": "fast"}, "'exact', 'surrogate'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(sc.InputError, match=message):
        fit_one(sc.Solver(sc.Heston, **options), HESTON.surface())
