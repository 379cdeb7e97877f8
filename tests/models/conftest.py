import numpy as np
import pytest
import QuantLib as ql

import simcal as sc
from simcal.kernels.simd import LANES
from simcal.models.family import Family


@pytest.fixture(scope="session")
def quantlib_vols():
    """Vols from the engine that `make_engine(flat curve, flat curve, unit spot)` returns."""

    def vols(make_engine, days, strikes):
        today = ql.Settings.instance().evaluationDate
        flat = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.0, ql.Actual365Fixed()))
        engine, prices = make_engine(flat, flat, ql.QuoteHandle(ql.SimpleQuote(1.0))), []
        for strike in strikes:
            payoff = ql.PlainVanillaPayoff(ql.Option.Call if strike >= 1 else ql.Option.Put, strike)
            option = ql.VanillaOption(payoff, ql.EuropeanExercise(today + days))
            option.setPricingEngine(engine)
            prices.append(option.NPV())
        return sc.implied_vol(prices, 1, strikes, days / 365, strikes >= 1)

    return vols


@pytest.fixture(scope="session")
def smile_gaps():
    """How far, in bp, the vols of simulated spots (per unit of forward) are from a model's."""

    def gaps(model, expiry, spots):
        strikes = np.exp(np.linspace(-2.5, 1.5, 5) * model.implied_vol(expiry, 1) * np.sqrt(expiry))
        assert abs(spots.mean() - 1) < 4 * spots.std() / np.sqrt(len(spots))
        payoffs = np.maximum((spots[:, None] / spots.mean() - strikes) * np.where(strikes < 1, -1, 1), 0)
        found = sc.implied_vol(payoffs.mean(axis=0), 1, strikes, expiry, strikes >= 1)
        return 1e4 * abs(found - model.implied_vol(expiry, strikes))

    return gaps


@pytest.fixture(scope="session")
def inner_spots():
    """The last spots (model, path) of the inner paths of rows of parameters, which share tiles."""

    def spots(family: Family, params, times, count=2**17):
        dynamics, state = family.dynamics(np.tile(params, (count, 1)))
        shape = (dynamics.drivers, len(state), len(times) - 1, LANES)
        normals = np.random.default_rng(1).standard_normal(shape, np.float32)
        record = np.empty_like(normals[0])
        dynamics.advance(state, np.asarray(times), normals, record)
        assert np.allclose(record[:, -1], state[:, 0], atol=1e-6)
        return np.exp(record[:, -1].reshape(count, -1).T, dtype=float)

    return spots
