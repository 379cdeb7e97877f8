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
