import dataclasses

import numpy as np
import pytest
import scipy.fft
from scipy import integrate

import simcal as sc
from simcal.models.bergomi import volterra

# McCrickerd and Pakkanen, "Turbocharging Monte Carlo pricing for the rough Bergomi model", table 2.
TABLE = {
    -0.9: ([-0.1787, 0, 0.1041], [0.2961, 0.2061, 0.1576]),
    0.0: ([-0.1475, 0, 0.1656], [0.2417, 0.2173, 0.2466]),
}
WORLDS = {
    "heston": sc.Heston(0.04, 1.5, 0.06, 0.8, -0.7),
    "rough": sc.RoughBergomi(sc.Curve([0.4, 0.8, 2], [0.03, 0.06, 0.045]), 1.9, -0.8, 0.1),
    "one-factor": sc.Bergomi(0.04, 2.5, -0.7, 3.0),
    "mean-reverting": sc.RoughBergomi(0.04, 2.0, -0.7, 0.15, beta=2.0),
}


def vols_of(prices, strikes, expiry):
    return sc.implied_vol(prices, 1, strikes, expiry, strikes >= 1)


def paid_vols(model, expiry, strikes, paths, **settings):
    spots = next(sc.Scenario(model, [expiry], seed=1, **settings).steps(paths)).spot
    spots /= spots.mean()
    prices = [np.maximum((spots - strike) * (1 if strike >= 1 else -1), 0).mean() for strike in strikes]
    return vols_of(np.array(prices), strikes, expiry)


@pytest.mark.slow
def test_without_correlation_the_surrogate_and_the_paths_match_the_published_table():
    strikes, model = np.exp(TABLE[0][0]), sc.RoughBergomi(0.235**2, 1.9, 0, 0.07)
    assert model.implied_vol(0.25, strikes) == pytest.approx(TABLE[0][1], abs=5e-4)
    assert paid_vols(model, 0.25, strikes, 2**20) == pytest.approx(TABLE[0][1], abs=10e-4)


def hybrid_vols(steps, paths, strikes):
    """The table's own method, written out: the hybrid scheme of Bennedsen, Lunde and Pakkanen."""
    hurst, eta, rho, xi, dt = 0.07, 1.9, -0.9, 0.235**2, 0.25 / steps
    kernel = np.diff(np.sqrt(2 * hurst) / (hurst + 0.5) * (np.arange(steps + 1) * dt) ** (hurst + 0.5)) / dt
    rest = dt ** (2 * hurst) - kernel[0] ** 2 * dt
    variance, random, found = (
        np.append(0, np.cumsum(kernel**2 * dt)[:-1] + rest),
        np.random.default_rng(0),
        [],
    )
    # Single precision takes half the time.
    spectrum = scipy.fft.rfft(np.float32(kernel), 2 * steps)
    level = np.float32(np.sqrt(xi) * np.exp(-(eta**2) / 4 * variance))
    for _ in range(paths // 500):
        moves = np.float32(random.standard_normal((250, steps))) * dt**0.5
        driver = np.zeros_like(moves)
        driver[:, 1:] = scipy.fft.irfft(scipy.fft.rfft(moves, 2 * steps) * spectrum)[:, : steps - 1]
        driver[:, 1:] += rest**0.5 * random.standard_normal((250, steps - 1))
        for sign in (1, -1):
            vol = level * np.exp(sign * eta / 2 * driver)
            total = (vol**2).sum(axis=1) * dt
            found.append([sign * rho * (vol * moves).sum(axis=1) - rho**2 * total / 2, (1 - rho**2) * total])
    logs, variances = np.concatenate(found, axis=1, dtype=float)
    forwards = np.exp(logs) / np.exp(logs).mean()
    prices = [sc.black_price(variances**0.5, forwards, strike, 1, strike >= 1).mean() for strike in strikes]
    return vols_of(np.array(prices), strikes, 0.25)


@pytest.mark.slow
def test_with_correlation_they_match_the_tables_method_once_its_steps_are_small():
    strikes, model = np.exp(TABLE[-0.9][0]), sc.RoughBergomi(0.235**2, 1.9, -0.9, 0.07)
    assert hybrid_vols(312, 100_000, strikes) == pytest.approx(TABLE[-0.9][1], abs=8e-4)
    # That method's error falls as steps^-(H + 1/2).
    fine = hybrid_vols(4096, 70_000, strikes)
    converged = fine + (fine - TABLE[-0.9][1]) / ((4096 / 312) ** 0.57 - 1)
    assert model.implied_vol(0.25, strikes) == pytest.approx(converged, abs=10e-4)
    assert paid_vols(model, 0.25, strikes, 2**20) == pytest.approx(converged, abs=10e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("expiry", "limit"), [(7 / 365, 30e-4), (1 / 12, 15e-4)])
def test_paths_pay_what_the_pricer_charges_at_the_default_step(expiry, limit):
    model = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
    strikes = np.exp(np.linspace(-2.5, 1.5, 5) * model.implied_vol(expiry, 1) * expiry**0.5)
    exact = model.monte_carlo(expiry, strikes).vol
    assert paid_vols(model, expiry, strikes, 2**19) == pytest.approx(exact, abs=limit)


def test_the_step_error_falls_at_least_as_the_step_to_the_power_hurst_and_a_half():
    model, strikes = sc.RoughBergomi(0.04, 2, -0.9, 0.3), np.array([0.8, 1, 1.1, 1.2, 1.28])
    exact = model.monte_carlo(1, strikes).vol
    gaps = [paid_vols(model, 1, strikes, 2**19, steps_per_year=steps) - exact for steps in (2, 8, 32)]
    errors = np.linalg.norm(gaps, axis=1)
    assert (errors[1:] < errors[:-1] * 4**-0.8).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", list(WORLDS)[1:])
def test_a_nodes_mean_variance_is_that_of_its_curve_and_of_its_future(name):
    now, later = (step["underlying"] for step in sc.Scenario(WORLDS[name], [0.3, 0.9]).steps(2**17))
    horizons = np.array([0.02, 0.6, 7])
    means = now.mean_variance(horizons)
    for row in range(5):
        assert means[:, row] == pytest.approx(now.model(row).curve.integral(horizons) / horizons, rel=0.004)
    for chosen in (means[1] < np.median(means[1]), means[1] > np.median(means[1])):
        growth = (later.spot / now.spot)[chosen]
        paid = 2 * (growth - 1 - np.log(growth)) / 0.6
        assert abs(paid.mean() - means[1, chosen].mean()) < 3 * paid.std() / 2**8


def test_the_kernel_is_the_rough_one_less_its_convolution():
    hurst, beta, time = 0.15, 2.0, 1.3

    def kernel(t):
        memory = integrate.quad(lambda s: np.exp(-beta * (t - s)), 0, t, weight="alg", wvar=(hurst - 0.5, 0))[
            0
        ]
        return np.sqrt(2 * hurst) * (t ** (hurst - 0.5) - beta * memory)

    assert volterra.integral(np.array(time), hurst, beta) == pytest.approx(integrate.quad(kernel, 0, time)[0])
    exact = integrate.quad(lambda t: kernel(t) ** 2, 0, time)[0]
    assert volterra.variance(np.array(time), hurst, beta) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(("hurst", "beta"), [(0.025, 0), (0.1, 0), (0.49, 0), (0.2, 3), (0.5, 4)])
def test_the_exponentials_follow_the_kernel(hurst, beta):
    rates, weights = volterra.exponentials(hurst, beta, 1 / 250)
    times = np.geomspace(1 / 250, 60, 50)
    found = times * (volterra.average_decay(times[:, None] * rates) @ weights)
    assert (
        abs(found - volterra.integral(times, hurst, beta)) < 1e-3 * volterra.integral(times, hurst, 0)
    ).all()


def test_a_small_vol_of_vol_gives_the_first_order_skew():
    """Bergomi and Guyon (2012): the ATM skew is rho eta sqrt(2H) T^(H - 1/2) / (2 (H + 1/2) (H + 3/2))."""
    model, strikes = sc.RoughBergomi(0.04, 0.1, -0.7, 0.2), np.exp([-0.02, 0.02])
    skew = -0.7 * 0.1 * np.sqrt(0.4) * 0.5**-0.3 / (2 * 0.7 * 1.7)
    assert np.diff(model.monte_carlo(0.5, strikes).vol) / 0.04 == pytest.approx(skew, rel=0.01)
    assert np.diff(model.implied_vol(0.5, strikes)) == pytest.approx(0.04 * skew, abs=1e-4)


def test_no_vol_of_vol_is_black_scholes():
    model = sc.Bergomi(sc.Curve([1, 2], [0.04, 0.09]), 0, -0.7, 1)
    assert model.implied_vol(2, [0.2, 1, 5]) == pytest.approx(0.065**0.5, rel=1e-5)
    assert model.monte_carlo(2, [0.2, 1, 5]).vol == pytest.approx(0.065**0.5, rel=1e-3)


@pytest.mark.slow
def test_standard_errors_match_the_spread_over_seeds():
    runs = [
        WORLDS["rough"].monte_carlo(1, [0.6, 1, 1.3], paths=4096, steps=64, seed=seed) for seed in range(40)
    ]
    vols, errors = np.transpose(runs, (1, 0, 2))
    assert np.sqrt((errors**2).mean(axis=0)) == pytest.approx(vols.std(axis=0), rel=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(WORLDS)[1:])
def test_node_surfaces_match_monte_carlo_on_the_nodes_own_curve(name):
    grid, gaps = sc.Grid([0.1, 0.6, 2], z=[-2.5, -1, 0, 0.5, 1.5]), []
    for step in sc.Scenario(WORLDS[name], [0.5, 10], seed=2, grid=grid).steps(3):
        for row, vols in enumerate(step.implied_vol):
            points = np.array(grid.expiries)[:, None], np.exp(grid.log_strikes(vols))
            exact = step["underlying"].model(row).monte_carlo(*points, paths=2**17, steps=128).vol
            gaps.append((vols - exact) * min(1, 0.2 / vols[:, 2].mean()))
    assert np.sqrt(np.mean(np.square(gaps))) < 5e-4


def test_outside_its_domain_the_surrogate_is_not_used():
    model = sc.Bergomi(0.04, 18, -0.5, 100)
    assert model.implied_vol(1, 0.9) == model.monte_carlo(1, 0.9).vol
    step = next(sc.Scenario(model, [0.1], grid=sc.Grid([1], moneyness=[0.9])).steps(1))
    with pytest.warns(RuntimeWarning, match=r"need Monte Carlo: expect 0\.02 s a node"):
        assert step.implied_vol[0, 0, 0] == pytest.approx(step["underlying"].model(0).monte_carlo(1, 0.9).vol)
    with pytest.raises(sc.InputError, match=r"is 12\.6; Monte Carlo .* up to 6"):
        sc.RoughBergomi(0.04, 4, -0.5, 0.5).implied_vol(10, 1)


def tower_gaps(model, smiles):
    """The vols of the mean value over nodes at 0.5 of options that expire at 1.1, less their day-0 vols."""
    grid = sc.Grid([0.6], z=np.sinh(np.arange(-18, 17) / 5))
    step = next(sc.Scenario(model, [0.5], seed=4, grid=grid, steps_per_year=500).steps(400_000))
    vols, spots, strikes = smiles(step, grid)[:, 0], step.spot / 100, np.array([0.8, 0.99, 1.1])
    prices, rows = [], np.arange(len(spots))
    for strike in strikes:
        place = np.interp(
            np.arcsinh(np.log(strike / spots) / vols[:, 18] / 0.6**0.5), np.arcsinh(grid.strikes), range(35)
        )
        left = np.minimum(place.astype(int), 33)
        vol = vols[rows, left] + (place - left) * (vols[rows, left + 1] - vols[rows, left])
        values = sc.black_price(vol, spots, strike, 0.6, strike >= 1)
        prices.append(values.mean() - np.polyfit(spots, values, 1)[0] * (spots.mean() - 1))
    return vols_of(np.array(prices), strikes, 1.1) - model.implied_vol(1.1, strikes)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORLDS)
def test_node_values_average_to_the_day_zero_price(name):
    assert abs(tower_gaps(WORLDS[name], lambda step, _: step.implied_vol)).max() < 10e-4


@pytest.mark.slow
def test_restarting_from_a_flat_curve_does_not():
    model = dataclasses.replace(WORLDS["rough"], xi=0.04)

    def restarted(step, grid):
        levels = np.geomspace(1e-6, 90, 200)
        table = np.array(
            [dataclasses.replace(model, xi=level).surface(sc.Grid([0.6], z=[0]))[0, 0] for level in levels]
        )
        return (
            np.interp(step.variance, levels, table)[:, None, None]
            * model.surface(grid)
            / model.implied_vol(0.6, 1)
        )

    assert abs(tower_gaps(model, restarted)).max() > 50e-4


@pytest.mark.parametrize("name", list(WORLDS)[1:])
def test_the_variance_has_the_models_mean_and_spread(name):
    model = WORLDS[name]
    logs = np.log(next(sc.Scenario(model, [1.0]).steps(100_000)).variance)
    spread = model.eta**2 * volterra.variance(np.array(1.0), model.hurst, model.beta)
    assert logs.var() == pytest.approx(spread, rel=0.015)
    assert logs.mean() == pytest.approx(np.log(model.curve(1.0)) - spread / 2, abs=0.02)
