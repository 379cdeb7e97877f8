import dataclasses
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from known_history import DAYS_PER_YEAR, EXPIRIES, LEVERAGE, VOLS, Z, deviations_from_today, history, normals

import simcal as sc

GRID, ATM, FORTNIGHT = sc.Grid(EXPIRIES, z=Z), 6, 14 / 365
LONG = history(normals(8000, 1))
SHORT = LONG.isel(date=slice(400))
CALL = sc.European("call", expiry=1.0, strike=100, option="call")
ASIAN = sc.Asian("asian", expiry=0.5, strike=100, option="call", fixings=[0.25, 0.5])


@pytest.fixture(scope="module")
def world():
    return sc.Historical.fit(LONG)


def moves(model, years, paths=8000, **options):
    scenario = sc.Scenario(model, [years], grid=GRID, **options)
    today, step = scenario.today(), next(scenario.steps(paths))
    found = {
        name: (
            np.log(step[name].spot / 100),
            np.log(step[name].implied_vol / today[name].implied_vol)[..., ATM],
        )
        for name in scenario.names
    }
    return found if isinstance(model, dict) else found["underlying"]


def skewed_market(level=0.3):
    expiry, k = np.meshgrid([0.1, 0.5, 1, 2], np.linspace(-0.5, 0.3, 9))
    k = k * np.sqrt(expiry)
    vols = sc.Heston(level**2, 1.0, level**2, 0.6, -0.6).implied_vol(expiry, np.exp(k))
    return sc.Quotes(expiry, 100 * np.exp(k), 100, vols, spot=100).market(0.0)


@pytest.mark.parametrize(("years", "tolerance"), [(FORTNIGHT, 0.06), (1.0, 0.15)])
def test_a_known_model_gives_back_its_moves(world, years, tolerance):
    returns, vols = moves(world, years)
    expected = deviations_from_today(years)
    assert vols.std(axis=0) == pytest.approx(expected, rel=tolerance)
    if years == FORTNIGHT:
        assert np.corrcoef(returns, vols[:, -1])[0, 1] == pytest.approx(LEVERAGE, abs=0.04)
        assert returns.std() == pytest.approx(world.implied_vol(1 / 12, 1.0) * np.sqrt(years), rel=0.06)


def test_returns_move_high_vols_harder_only_where_history_says_so(world):
    def slope(model, above):
        """Of the two-year log vol on the spot, over a day that starts from a log vol `above` the mean."""
        today = history(np.zeros((1, 4)), scale=np.exp(above)).implied_vol.values
        returns, vols = moves(model.started_from_each(lambda grid: today)[0], 1 / 365)
        return np.polyfit(returns / returns.std(), vols[:, -1], 1)[0] * DAYS_PER_YEAR**0.5 / VOLS[0]

    stressed = sc.Historical.fit(history(normals(8000, 1), stress=-1.0))
    assert slope(world, 0.4) == pytest.approx(LEVERAGE, abs=0.07)
    assert slope(stressed, 0.4) == pytest.approx(LEVERAGE - 0.4, abs=0.1)
    # A calm start keeps the whole history's moves.
    assert slope(stressed, -0.4) == pytest.approx(LEVERAGE, abs=0.07)


@pytest.mark.parametrize("strikes", [slice(None), slice(2, -2)])
def test_a_start_from_the_last_surface_is_the_fit_itself_although_smiles_are_no_ssvi(strikes):
    past = SHORT.assign(implied_vol=SHORT.implied_vol * (1 + 0.01 * SHORT.z**3)).isel(z=strikes)
    fitted = sc.Historical.fit(past)
    (started,) = fitted.started_from_each(
        lambda grid: past.implied_vol[-1:].interp(z=list(grid.strikes)).values
    )
    assert started.surface(GRID) == pytest.approx(fitted.surface(GRID), rel=1e-5)


@pytest.mark.slow
def test_the_spot_grows_at_its_drift_although_history_rebounds():
    shocks = normals(3000, 2)
    shocks[1:, 0] -= 0.3 * shocks[:-1, 0]
    scenario = sc.Scenario(sc.Historical.fit(history(shocks)), [5.0], market=sc.Market(drift=0.05))
    assert next(scenario.steps(20_000)).spot.mean() == pytest.approx(100 * np.exp(0.25), rel=0.008)


def test_it_starts_from_todays_surface_or_else_from_the_last(world):
    assert world.surface(GRID) == pytest.approx(LONG.implied_vol[-1].values, rel=2e-3)
    market, grid = skewed_market(), sc.Grid([0.1, 1.0], z=[-1, 0, 1])
    scenario = sc.Scenario(world, [FORTNIGHT], market=market, grid=grid)
    assert scenario.today().implied_vol[0] == pytest.approx(market.surface.surface(grid), rel=1e-4)
    assert np.log(next(scenario.steps(4000)).spot).std() == pytest.approx(0.295 * FORTNIGHT**0.5, rel=0.08)


@given(st.lists(st.floats(-12, 12), min_size=6, max_size=6))
def test_no_factors_give_arbitrage(world, factors):
    grid = sc.Grid(np.geomspace(0.02, 12, 25), z=np.arange(-12, 9) / 4)
    vols = world.with_factors(np.array(factors[: len(world.factors)])).surface(grid)
    dense = sc.Grid(grid.expiries, moneyness=np.geomspace(0.7, 1.3, 15))
    by_strike = world.with_factors(np.array(factors[: len(world.factors)])).surface(dense)
    assert not sc.check_arbitrage(vols, grid).butterfly.any()
    assert (np.diff(by_strike**2 * dense.times[:, None], axis=0) > 0).all()


def test_a_node_has_the_surface_and_the_fair_variance_of_its_own_model(world):
    nodes = next(sc.Scenario(world, [1.0]).steps(20))["underlying"]
    model, k = nodes.model(17), np.linspace(-14, 4, 40_001)
    for grid in ("long", "paper"):
        assert nodes.surface(grid)[17] == pytest.approx(model.surface(grid), rel=2e-5)
    strip = 2 * np.trapezoid(model.price(0.7, np.exp(k), k > 0) * np.exp(-k), k) / 0.7
    assert nodes.mean_variance(0.7)[17] == pytest.approx(strip, rel=1e-4)


def test_a_path_depends_on_neither_its_block_nor_other_dates(world):
    scenario = sc.Scenario(pickle.loads(pickle.dumps(world)), [0.3, 1.0], seed=4)
    whole = list(sc.Scenario(world, [0.3, 1.0], seed=4).steps(100))[-1]
    part = list(scenario.steps(range(37, 58), at=[0.0123, 0.777]))[-1]
    assert np.array_equal(part.spot, whole.spot[37:58])
    assert np.array_equal(part.implied_vol, whole.implied_vol[37:58])


@pytest.fixture(scope="module")
def trio():
    first = normals(3000, 3)
    second = 0.6 * first + 0.8 * normals(3000, 4)
    # This one closes earlier, so half of each day's news reaches it a day late.
    late = history(np.sqrt(0.5) * (first + np.roll(first, 1, axis=0)), scale=1.5)[["spot"]]
    histories = {"A": history(first), "B": history(second), "C": late}
    return histories, sc.Historical.fit(histories, borrow={"C": "A"})


def test_underlyings_move_together_as_they_did(trio):
    histories, models = trio
    found = moves(models, FORTNIGHT)
    for other in "BC":
        past = [np.log(histories[name].spot).to_series().diff(10).dropna() for name in ("A", other)]
        assert np.corrcoef(found["A"][0], found[other][0])[0, 1] == pytest.approx(
            np.corrcoef(past)[0, 1], abs=0.06
        )
    assert np.corrcoef(found["A"][1][:, 3], found["B"][1][:, 3])[0, 1] == pytest.approx(0.6, abs=0.06)
    assert found["C"][1] == pytest.approx(found["A"][1], abs=1e-4)
    assert models["C"].implied_vol(1, 1) / models["A"].implied_vol(1, 1) == pytest.approx(1.5, rel=0.05)
    scenario = sc.Scenario(models, [0.5])
    assert np.array_equal(next(scenario.steps(50, names="B")).spot, next(scenario.steps(50))["B"].spot)


def test_what_paths_cannot_honour_is_refused(world, trio):
    histories, models = trio
    rates = sc.Market(rate=0.02, rate_model=sc.HullWhite(0.03, 0.01))
    for message, model, options in [
        ("correlation cannot be set", models, {"correlation": np.eye(3)}),
        ("fit them together", {"A": world, "B": models["B"]}, {}),
        ("fit them together", {"A": world, "B": sc.Heston(0.04, 1, 0.04, 0.5, -0.5)}, {}),
        ("at least 200", world, {"steps_per_year": 12}),
        ("rate_correlation", world, {"market": rates, "rate_correlation": {("rate", "underlying"): 0.3}}),
    ]:
        with pytest.raises(sc.InputError, match=message):
            sc.Scenario(model, [1.0], **options)
    with pytest.raises(sc.InputError, match="correlation cannot be set or shifted"):
        sc.Stress(correlation=0.1).applied(sc.Scenario(models, [1.0]), sc.Portfolio([CALL]))
    with pytest.raises(sc.InputError, match="borrow="):
        sc.Historical.fit(histories)
    with pytest.raises(sc.InputError, match="closes alone"):
        sc.Historical.fit(histories["C"])


def test_a_stress_period_replays_its_own_days():
    shocks = normals(3000, 5)
    shocks[1000:1600] *= 2
    past = history(shocks)
    stressed = sc.Historical.fit(past, period=tuple(past.date.values[[1000, 1599]]))
    assert moves(stressed, FORTNIGHT)[1].std(axis=0) == pytest.approx(
        2 * deviations_from_today(FORTNIGHT), rel=0.15
    )


def test_a_market_far_outside_the_history_is_not_pulled_back_at_once():
    """At four times history's vols, a pull in proportion would take 0.3 off their logs in two weeks."""
    assert abs(moves(sc.Historical.fit(SHORT), FORTNIGHT, market=skewed_market(0.8))[1][:, 3].mean()) < 0.15


def changed(past, rows, name, values):
    copy = past.copy(deep=True)
    copy[name].values[rows] = values
    return copy


def test_order_duplicates_and_a_stated_split_change_nothing():
    plain, day = sc.Historical.fit(SHORT), str(SHORT.date.values[200])[:10]
    shuffled = sc.Historical.fit(SHORT.isel(date=[*range(399, -1, -1), 7]))
    assert shuffled == plain
    assert "1 date (2001-01-10) given twice" in repr(shuffled)
    split = changed(SHORT, slice(200, None), "spot", SHORT.spot.values[200:] / 2)
    with pytest.raises(sc.InputError, match=f"looks like a split.*{day}': 2"):
        sc.Historical.fit(split)
    assert sc.Historical.fit(split, splits={day: 2}) == plain
    assert sc.Historical.fit(split, splits={day: 1}) != plain


@pytest.mark.parametrize(
    ("past", "note"),
    [
        (SHORT.drop_isel(date=range(100, 160)), "1 gap"),
        (changed(SHORT, slice(100, 160), "spot", SHORT.spot.values[99]), "60 dates .* as stale"),
        (
            changed(SHORT, slice(100, 160), "implied_vol", SHORT.implied_vol.values[99]),
            "60 dates .* as stale",
        ),
        (changed(SHORT, slice(100, 160), "spot", np.nan), "60 dates .* without a close"),
        (changed(SHORT, slice(100, 160), "implied_vol", np.nan), "60 dates .* under 3 vols"),
    ],
)
def test_a_hole_is_named_and_is_no_days_move(past, note):
    fitted = sc.Historical.fit(past)
    assert fitted == sc.Historical.fit(SHORT.drop_isel(date=range(100, 160)))
    assert fitted.describe()["days"] == 338
    assert re.search(note, repr(fitted))


@pytest.mark.parametrize(
    ("past", "message"),
    [
        (SHORT.isel(date=slice(100)), "too short to fit: it has 99"),
        (LONG.isel(date=slice(None, None, 5)), "must be daily"),
        (xr.concat([SHORT, 1.01 * SHORT.isel(date=[7])], "date"), "2001-01-10 twice"),
        (SHORT.assign(implied_vol=100 * SHORT.implied_vol), "in decimals"),
        (SHORT.sel(z=[0]), "at least 3 strikes"),
        (SHORT.spot, "must be a Dataset"),
    ],
)
def test_an_unusable_history_is_refused_with_the_cause(past, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Historical.fit(past)


def test_saved_models_come_back_whole(trio, tmp_path):
    _, models = trio
    for saved in (models, models["C"].with_vol_shift(0.02)):
        saved.save(tmp_path / "world.json")
        loaded = sc.Historical.load(tmp_path / "world.json")
        assert (loaded, repr(loaded)) == (saved, repr(saved))
    text = (tmp_path / "world.json").read_text()
    for message, damaged in [
        ("damaged", text[:-100]),
        ("format 2", text.replace('"simcal_historical": 1', '"simcal_historical": 2')),
        ("do not fit together", text.replace('"kept": [', '"kept": [0.5, ')),
    ]:
        (tmp_path / "world.json").write_text(damaged)
        with pytest.raises(sc.InputError, match=message):
            sc.Historical.load(tmp_path / "world.json")


def test_format_1_opens():
    stored = sc.Historical.load(Path(__file__).parents[1] / "stored" / "historical-format-1.json")
    assert stored.surface(GRID) == pytest.approx(LONG.implied_vol[249].values, rel=2e-3)
    assert moves(stored, FORTNIGHT)[1].std(axis=0) == pytest.approx(deviations_from_today(FORTNIGHT), rel=0.4)


def test_stresses_move_todays_market(world):
    market = skewed_market()
    base = sc.Scenario(world, [0.5], market=market, grid=GRID)
    before = base.today().implied_vol[0]
    raised = sc.Stress(spot=-0.2, vol=0.05).applied(base, sc.Portfolio([CALL]))[0].today().implied_vol[0]
    assert (raised - before)[:, ATM] == pytest.approx(0.05, abs=0.003)
    steeper = sc.Stress(skew=-0.2).applied(base, sc.Portfolio([CALL]))[0].today().implied_vol[0]
    assert steeper[:, ATM] == pytest.approx(before[:, ATM], rel=1e-5)
    assert (steeper[:, ATM + 2] < 0.98 * before[:, ATM + 2]).all()
    table = sc.stress(base, 256, {"up": sc.Stress(vol=0.05)}, portfolio=sc.Portfolio([CALL]))
    assert table.value.diff("stress").item() == pytest.approx(0.05 * 39.4, rel=0.06)  # Black's vega


def test_another_fit_gets_an_anchor_of_its_own(world):
    grid = sc.Grid([0.1, 1.0], z=[-1, 0, 0.5])
    base = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0.5, -0.5), [0.5], market=skewed_market(), grid=grid)
    for model in (world, sc.Historical.fit(SHORT)):
        varied = base.varied(model=model)
        assert varied.today().implied_vol == pytest.approx(base.today().implied_vol, rel=1e-4)
        base = varied


@pytest.mark.slow
def test_pfe_margin_and_value_at_risk_are_quantiles_of_the_nodes(world):
    scenario, book = sc.Scenario(world, [FORTNIGHT], market=skewed_market()), sc.Portfolio([CALL])
    run = sc.simulate(world, [FORTNIGHT], 8192, market=skewed_market(), portfolio=book)
    values, today = (
        run.value.values.ravel(),
        100 * sc.black_price(scenario.markets["underlying"].surface.implied_vol(1, 1), 1, 1, 1, True),
    )
    assert sc.value_at_risk(scenario, 8192, portfolio=book).total_var == pytest.approx(
        today - np.quantile(values, 0.01), rel=0.01
    )
    assert run.pfe.sel(exposure_time=FORTNIGHT, method="nearest") == pytest.approx(
        np.quantile(values, book.quantile), rel=0.01
    )
    terms = sc.NettingSet("default", collateral=sc.Collateral(initial_margin=sc.VarMargin()))
    margined = sc.Valuation(dataclasses.replace(book, netting_sets=[terms]), scenario).run(64)
    assert margined.initial_margin[0, 0] == pytest.approx(np.quantile(values, 0.99) - today, rel=0.08)


@pytest.mark.slow
def test_a_contract_is_valued_under_each_nodes_fit(world):
    book, net = sc.Portfolio([ASIAN]), sc.DirectNet(sc.Heston)
    run = sc.simulate(world, [0.25], 256, calibrator=net, portfolio=book).compute().isel(time=0, trade=0)
    # With one fixing left, the Asian is half a call.
    strikes = 200 - run.spot.values
    exact = [
        0.5 * spot * sc.Heston(*params).price(0.25, strike / spot)
        for spot, strike, params in zip(run.spot.values, strikes, run.params.values, strict=True)
    ]
    assert np.sqrt(np.mean((run.value.values - exact) ** 2)) < 0.02 * np.mean(exact)


def test_prices_are_refused(world):
    scenario = sc.Scenario(world, [0.5], market=sc.Market(rate=0.02))
    with pytest.raises(sc.InputError, match="needs a calibrator"):
        sc.Valuation(sc.Portfolio([ASIAN]), scenario)
    book = sc.Portfolio([CALL], [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))])
    with pytest.raises(sc.InputError, match="XVA is a price"):
        sc.Valuation(book, scenario)


@pytest.mark.slow
def test_a_stored_run_is_the_lazy_one_whatever_the_chunks(trio, tmp_path):
    basket = sc.European("worst", expiry=0.25, strike=1, option="put", underlying=["A", "C"], basket="worst")
    options = {"portfolio": sc.Portfolio([basket]), "calibrator": sc.DirectNet(sc.Heston)}
    lazy = sc.simulate(trio[1], [0.1, 0.25], 96, chunk_size=32, **options)
    stored = sc.simulate(trio[1], [0.1, 0.25], 96, chunk_size=80, store=tmp_path / "run", **options)
    names = ["spot", "implied_vol", "params", "pfe"]
    xr.testing.assert_equal(lazy[names].compute(), stored[names].compute())


def test_the_shortest_horizon_has_a_days_move(world):
    assert moves(world, 0.5 / 365)[1].std(axis=0) == pytest.approx(deviations_from_today(1 / 261), rel=0.06)
