"""Every pair of features is worth what its paths pay. The markets and trades are the benchmark's."""

import itertools
import pathlib
import runpy

import numpy as np
import pytest

import simcal as sc

CASES = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/benchmarks/feature_pairs.py"))
YEARS = 0.3
BOOK = [
    ({"quanto", "basket", "rights", "seasoned", "short"}, "A"),
    ({"quanto", "basket", "barrier"}, "A"),
    ({"composite", "rights", "barrier", "seasoned"}, "A"),
    ({"composite", "barrier", "short"}, "B"),
]
OF_SHARES = {"A": {"rough"}, "B": {"jumps"}}


def features_met(features, share):
    shares = OF_SHARES["A"] | OF_SHARES["B"] if "basket" in features else OF_SHARES[share]
    return features | shares | {"anchored", "rates", "dividends"}


@pytest.mark.slow
def test_every_pair_of_features_is_worth_what_its_paths_pay():
    for pair in map(set, itertools.combinations(CASES["OF_MARKETS"] + CASES["OF_TRADES"], 2)):
        assert pair in CASES["APART"] or any(pair <= features_met(*each) for each in BOOK), pair
    scenario = CASES["scenario_of"](np.random.default_rng(0), set(CASES["OF_MARKETS"]), YEARS)
    misses, errors = CASES["misses"]([CASES["trade_of"](*each, YEARS) for each in BOOK], scenario, 49_152)
    assert (3 * errors < 0.03).all()
    assert (abs(misses) <= np.maximum(0.015, 3 * errors)).all()


def test_a_composite_basket_is_refused():
    with pytest.raises(sc.InputError, match="composite"):
        CASES["trade_of"]({"composite", "basket"}, "A", YEARS)


@pytest.mark.slow
def test_a_quanto_put_has_the_anchors_ratio_at_its_own_moneyness():
    """All the skew is the anchor's, and the quanto's forward lies far from the plain one."""
    expiries, truth = np.array([[0.5], [2.0]]), sc.Heston(0.06, 1, 0.06, 0.5, -0.8)
    moneyness = np.exp(np.linspace(-3, 1.5, 13) * 0.25 * np.sqrt(expiries))
    quotes = sc.Quotes(expiries, 100 * moneyness, 100, truth.implied_vol(expiries, moneyness), spot=100)
    markets = {
        "S": sc.Market(100, 0.0, currency="USD", surface=quotes.surface),
        "FX": sc.Market(1.0, 0.0, currency="EUR", foreign="USD"),
    }
    models = {"S": sc.Heston(0.05, 1, 0.05, 0, 0), "FX": sc.Heston(0.04, 1, 0.04, 0, 0)}
    settings = {"currency": "EUR", "driver_correlation": [[1, -0.7], [-0.7, 1]], "steps_per_year": 48}
    put = sc.European("put", underlying="S", currency="EUR", expiry=2, strike=110, option="put")
    misses, _ = CASES["misses"]([put], sc.Scenario(models, [2], market=markets, **settings), 16_384)
    assert abs(misses[0]) < 0.015
