"""Trades whose values need the rates and the FX vols to move along with the spot."""

import itertools

import numpy as np
import pytest

import simcal as sc

RATE, VOL, RHO = 0.03, 0.15, 0.4
RATES = sc.HullWhite(0.05, sc.Curve([3, 8], [0.018, 0.012]))
FLAT = sc.Heston(VOL**2, 1, VOL**2, 0, 0)
EARLY, LATE = 4, 8


def with_rates(times):
    market = sc.Market(rate=RATE, rate_model=RATES)
    pairs = {("rate", "underlying"): RHO}
    return sc.Scenario(FLAT, times, market=market, rate_correlation=pairs, steps_per_year=12)


def late_call(c):
    c.pay(LATE, np.maximum(c.spot(EARLY) - 110, 0))


def late_call_value(time, spot, near_bond, far_bond, rho=RHO):
    """Black's formula in the measure of the bond that matures with the payment."""
    times = np.linspace(time, EARLY, 2001)
    near, far = RATES.bond_vol(times, EARLY), RATES.bond_vol(times, LATE)
    variance = np.mean(VOL**2 + 2 * rho * VOL * near + near**2)
    convexity = -np.mean((rho * VOL + near) * (far - near)) * (EARLY - time)
    return far_bond * sc.black_price(variance**0.5, spot / near_bond * np.exp(convexity), 110, EARLY - time)


LATE_CALL = sc.Contract("late call", expiry=LATE, fixings=[EARLY, LATE], script=late_call)
LIGHT = {"inner_steps_per_year": 12}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calibrator", "pilot_paths"), [(None, 1024), (sc.Frozen(sc.Heston), 1024), (sc.Frozen(sc.Heston), 0)]
)
def test_a_call_that_is_paid_years_later_has_its_convexity_at_every_node(calibrator, pilot_paths):
    pricing = sc.Pricing(pilot_paths=pilot_paths, inner_paths=256 if pilot_paths else 2048, **LIGHT)
    scenario, book = with_rates([2]), sc.Portfolio([LATE_CALL], pricing=pricing, integration="end-of-period")
    today = late_call_value(0, 100, *np.exp(-RATE * np.array([EARLY, LATE])))
    settings = {"market": scenario.markets, "rate_correlation": scenario.rate_correlation}
    run = sc.simulate(FLAT, [0, 2], 32, steps_per_year=12, calibrator=calibrator, portfolio=book, **settings)
    values = run.value.squeeze().transpose("time", "path").values
    assert values[0] == pytest.approx(today, rel=0.005)
    step = next(scenario.steps(32))
    bonds = (
        np.exp(RATES.log_bond_shift(2, end, step.rates[None].state) - RATE * (end - 2))
        for end in (EARLY, LATE)
    )
    misses = values[1] - late_call_value(2, step.spot, *bonds)
    assert abs(misses.mean()) < 0.01 * today
    assert misses.std() < 0.025 * today


@pytest.mark.slow
def test_a_hosts_rate_model_moves_the_inner_paths_too():
    market = sc.Market(rate=RATE, rate_model=RATES)
    vols = sc.Scenario(FLAT, [1], market=market, grid="long").today().implied_vol[0]
    book = sc.Portfolio([LATE_CALL], pricing=sc.Pricing(**LIGHT))
    host = sc.Host(book, [1], market=market, today=vols, grid="long", calibrator=sc.Frozen(sc.Heston))
    today = late_call_value(0, 100, *np.exp(-RATE * np.array([EARLY, LATE])), rho=0)
    assert host.day0.value[0] == pytest.approx(today, rel=0.01)


@pytest.mark.slow
def test_an_issuers_right_to_call_a_note_against_quantlibs_tree():
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(1, 1, 2030)
    dates, count, calls = [today + 365 * i for i in range(7)], ql.Actual365Fixed(), ql.CallabilitySchedule()
    for date in dates[1:-1]:
        calls.append(ql.Callability(ql.BondPrice(100, ql.BondPrice.Clean), ql.Callability.Call, date))
    schedule = ql.Schedule(dates, ql.NullCalendar(), ql.Unadjusted)
    bond = ql.CallableFixedRateBond(0, 100, schedule, [0.035], count, ql.Unadjusted, 100, today, calls)
    curve = ql.YieldTermStructureHandle(ql.FlatForward(today, RATE, count))
    bond.setPricingEngine(ql.TreeCallableFixedRateBondEngine(ql.HullWhite(curve, 0.05, 0.012), 400))
    terms = {"coupon_level": 1e-6, "protection_level": 1e-6, "call_level": None, "issuer_call": True}
    note = sc.Autocallable("note", expiry=6, fixings=6, coupon=0.035, quantity=100, **terms)
    market = sc.Market(rate=RATE, rate_model=sc.HullWhite(0.05, 0.012))
    # No call date is an output date, and the paths must still use the right where it pays.
    scenario = sc.Scenario(FLAT, [2.6, 6.1], market=market, steps_per_year=12)
    book = sc.Portfolio([note], pricing=sc.Pricing(**LIGHT), integration="end-of-period")
    run = sc.Valuation(book, scenario).run(8192)
    assert run.trade_value[0, 0] == pytest.approx(bond.NPV(), abs=0.05)
    assert abs(run.drift).max() < 0.1


SHARE, FX, DRIVERS, YEARS = (0.05, 1.2, 0.04, 0.5, -0.7), (0.02, 1.0, 0.015, 0.2, 0.0), 0.6, 3
QUANTO = {"underlying": "S", "currency": "EUR", "expiry": YEARS}


def two_hestons(times):
    markets = {
        "S": sc.Market(100, 0.04, currency="USD"),
        "X": sc.Market(0.9, RATE, 0.04, currency="EUR", foreign="USD"),
    }
    models, drivers = {"S": sc.Heston(*SHARE), "X": sc.Heston(*FX)}, [[1, DRIVERS], [DRIVERS, 1]]
    return sc.Scenario(models, times, market=markets, currency="EUR", driver_correlation=drivers)


def euler_spots_and_squares(paths=50_000, steps=150):
    """Step both variances in euros, and the share in euros and in dollars on the same normals."""
    random, dt, rest = np.random.default_rng(1), YEARS / steps, np.sqrt(1 - DRIVERS**2)
    logs, squares, share, fx = (
        np.zeros((2, paths)),
        np.zeros((2, paths)),
        np.full((2, paths), SHARE[0]),
        FX[0],
    )
    for _ in range(steps):
        spot, own, other = random.standard_normal((3, paths), np.float32) * np.sqrt(dt)
        vol, fx_vol = np.sqrt(share.clip(0)), np.sqrt(np.maximum(fx, 0))
        spot = spot - np.array([[DRIVERS], [0]]) * fx_vol * dt
        move = (0.04 - vol**2 / 2) * dt + vol * spot
        logs, squares = logs + move, squares + move**2
        noise = SHARE[4] * spot + np.sqrt(1 - SHARE[4] ** 2) * own
        share = share + SHARE[1] * (SHARE[2] - vol**2) * dt + SHARE[3] * vol * noise
        fx = fx + FX[1] * (FX[2] - fx_vol**2) * dt + FX[3] * fx_vol * (DRIVERS * own + rest * other)
    return 100 * np.exp(logs), squares / YEARS


@pytest.mark.slow
def test_quantos_under_stochastic_vols_against_euler_steps():
    def trades(name, **terms):
        return [
            sc.Forward(f"{name} forward", strike=0, **terms),
            sc.European(f"{name} put", strike=80, option="put", **terms),
            sc.European(f"{name} call", strike=135, option="call", **terms),
            sc.Digital(f"{name} digital", strike=135, option="call", **terms),
            sc.VarianceSwap(f"{name} variance", strike=0, fixings=150, **terms),
        ]

    contract = sc.Asian(
        "call as a contract", strike=135, option="call", fixings=[YEARS - 0.001, YEARS], **QUANTO
    )
    book = sc.Portfolio(
        [*trades("quanto", **QUANTO), *trades("plain", underlying="S", expiry=YEARS), contract]
    )
    values = sc.Valuation(book, two_hestons([YEARS])).day0.value
    spots, variances = euler_spots_and_squares()
    means = np.mean([spots, (80 - spots).clip(0), (spots - 135).clip(0), spots > 135, variances], axis=2)
    # The ratios to the plain trades leave out most of the steps' bias and of the noise.
    expected = means[:, 0] / means[:, 1] * np.exp((0.04 - RATE) * YEARS) * values[5:10] / 0.9
    assert values[0] == pytest.approx(expected[0], rel=0.001)
    assert values[1:5] == pytest.approx(expected[1:], rel=0.015)
    assert values[-1] == pytest.approx(expected[2], rel=0.015)


@pytest.mark.slow
def test_a_quanto_contract_has_the_fx_vega_of_the_same_payoff_on_the_surface():
    terms, world = QUANTO | {"expiry": 1, "strike": 105, "option": "call"}, two_hestons([1])
    trades = [sc.European("a", netting_set="a", **terms), sc.Asian("b", netting_set="b", fixings=1, **terms)]
    book = sc.Portfolio(trades, [sc.NettingSet("a"), sc.NettingSet("b")], integration="end-of-period")
    settings = {"market": world.markets, "currency": "EUR", "driver_correlation": world.driver_correlation}
    run = sc.simulate(
        world.models, [0.25, 1], 64, calibrator=sc.DirectNet(sc.Heston), portfolio=book, **settings
    )
    vegas = run.vega.sel(underlying="X", time=0.25).mean("path").transpose("netting_set", ...).values
    assert vegas[0].sum() < -1
    assert vegas[1].sum() == pytest.approx(vegas[0].sum(), rel=0.1)


@pytest.mark.slow
def test_a_quantos_values_do_not_depend_on_the_longer_ones_beside_it():
    short = sc.European("short", strike=110, option="call", **QUANTO | {"expiry": 0.8})
    longer = sc.European("longer", strike=110, option="call", **QUANTO)
    alone, beside = (
        sc.Valuation(sc.Portfolio(trades), two_hestons([0.5])).run(64).trade_value[0]
        for trades in ([short], [short, longer])
    )
    assert alone[0] == beside[0]
    assert alone == pytest.approx(beside, rel=1e-12)


@pytest.mark.slow
def test_a_composite_under_two_rate_models_against_blacks_formula():
    dollar = sc.HullWhite(0.1, 0.02)
    markets = {
        "S": sc.Market(100, 0.05, currency="USD", rate_model=dollar),
        "X": sc.Market(0.9, RATE, 0.05, currency="EUR", foreign="USD", rate_model=RATES),
    }
    pairs = {("EUR", "S"): 0.3, ("EUR", "X"): 0.2, ("USD", "X"): -0.4, ("EUR", "USD"): 0.3}
    settings = {"currency": "EUR", "correlation": [[1, -0.4], [-0.4, 1]], "rate_correlation": pairs}
    scenario = sc.Scenario({"S": FLAT, "X": FLAT}, [5], market=markets, steps_per_year=12, **settings)
    call = sc.European(
        "c", underlying="S", currency="EUR", composite=True, expiry=5, strike=100, option="call"
    )
    bond = RATES.bond_vol(np.linspace(0, 5, 2001), 5)
    vol = np.mean(VOL**2 * (2 - 2 * 0.4) + 2 * (0.3 + 0.2) * VOL * bond + bond**2) ** 0.5
    expected = np.exp(-5 * RATE) * sc.black_price(vol, 90 * np.exp(5 * RATE), 100, 5)
    found = sc.Valuation(sc.Portfolio([call], pricing=sc.Pricing(**LIGHT)), scenario).day0.value[0]
    assert found == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("option", "sign"), [("put", -1), ("call", 1)])
def test_an_fx_digital_in_the_foreign_currency_is_its_static_hedge_on_every_path(option, sign):
    """One dollar is the FX rate in euros: the strike, plus a call or less a put."""
    terms = {"expiry": 2, "strike": 0.95, "option": option}
    trades = [
        sc.Digital("dollars", currency="USD", **terms),
        sc.Digital("euros", quantity=-0.95, **terms),
        sc.European("option", quantity=-sign, **terms),
    ]
    market, model = (
        sc.Market(0.9, RATE, 0.04, currency="EUR", foreign="USD"),
        sc.Heston(0.04, 1, 0.04, 0.5, 0.5),
    )
    run = sc.Valuation(sc.Portfolio(trades), sc.Scenario({"X": model}, [1, 2], market=market)).run(256)
    assert run.trade_value[0, 0] > 0.2
    assert max(run.epe.max(), run.ene.max(), abs(run.drift.sum(axis=0)).max()) < 1e-6


@pytest.mark.slow
def test_a_variance_swap_that_is_read_from_a_strip_leaves_out_the_bonds_variance():
    book = sc.Portfolio([sc.VarianceSwap("v", expiry=LATE, strike=0)], pricing=sc.Pricing(vanillas="model"))
    found = sc.Valuation(book, with_rates([LATE]), sc.Solver(sc.Heston)).day0.value[0]
    assert found == pytest.approx(VOL**2 * np.exp(-RATE * LATE), rel=0.015)


def cap(c):
    for start, end in itertools.pairwise(c.dates):
        c.pay(end, np.maximum(c.interest(start, end) - 0.035 * (end - start), 0))


def payer_swaption(c):
    """It settles in cash, on a swap with yearly periods up to year 6."""
    for time in c.dates:
        bonds = [c.bond(time, end) for end in range(round(time) + 1, 7)]
        c.holder_may_end(time, np.maximum(1 - bonds[-1] - 0.035 * sum(bonds), 0))


@pytest.mark.slow
def test_a_cap_and_swaptions_written_as_contracts_are_worth_the_built_in_ones():
    swap = {"start": 1, "expiry": 6, "fixed_rate": 0.035, "option": "payer"}
    trades = [
        sc.Contract("cap", expiry=6, fixings=6, script=cap),
        sc.Contract("European", expiry=1, script=payer_swaption),
        sc.Contract("Bermudan", expiry=5, fixings=5, script=payer_swaption),
        sc.Cap("built-in cap", start=1, expiry=6, strike=0.035),
        sc.Swaption("built-in European", **swap),
        sc.Swaption("built-in Bermudan", exercise="bermudan", **swap),
    ]
    scenario = sc.Scenario(FLAT, [6], market=sc.Market(rate=RATE, rate_model=sc.HullWhite(0.05, 0.012)))
    values = sc.Valuation(sc.Portfolio(trades), scenario).day0.value
    assert values[:3] == pytest.approx(values[3:], rel=0.005)


@pytest.mark.slow
def test_a_spot_is_read_after_a_rate_that_fixes_at_the_same_time():
    def script(c):
        c.pay(1, c.interest(0.5, 1) * c.spot(0.5))

    trade = sc.Contract("c", expiry=1, fixings=2, script=script)
    scenario = sc.Scenario(FLAT, [0.5, 1], market=sc.Market(rate=RATE), steps_per_year=12)
    found = sc.Valuation(sc.Portfolio([trade], pricing=sc.Pricing(pilot_paths=256)), scenario).run(256)
    assert found.trade_value[0, 1] == pytest.approx(100 * (1 - np.exp(-RATE / 2)), rel=0.005)


@pytest.mark.parametrize(("time", "maturity"), [(-0.5, 2), (1, 0.5), (1.5, 2)])
def test_a_bond_must_be_observed_during_its_life_and_the_trades(time, maturity):
    trade = sc.Contract("c", expiry=1, script=lambda c: c.pay(1, c.bond(time, maturity)))
    with pytest.raises(sc.InputError, match="observes a bond"):
        sc.Valuation(sc.Portfolio([trade]), with_rates([1])).run(1)
