import os
import runpy
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from picklable import KnownHeston, lookback, straddle_payoff, straddle_price

import simcal as sc

# The test workers fill the cores already, and a library's own threads then spin against them.
for threads in ("OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.setdefault(threads, "1")

runpy.run_path(str(Path(__file__).parent / "startup" / "sitecustomize.py"))
collect_ignore = ["startup"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever has been imported, which changes with the order of tests.
providers._get_local_constants = providers.Constants


def pytest_collection_modifyitems(items):
    """Put the examples first. Idle workers take from the end, and each would start a process for them."""
    items.sort(key=lambda item: item.path.name != "test_examples_and_docs.py")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data. Tests that need it skip without it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def known():
    return KnownHeston


@pytest.fixture(scope="session")
def heston():
    return sc.Heston(v0=0.04, kappa=1.5, theta=0.05, sigma=0.6, rho=-0.7)


@pytest.fixture(scope="session")
def market():
    return sc.Market(spot=100, rate=sc.Curve([0.4, 1], [0.02, 0.05]), dividend=0.01)


@pytest.fixture(scope="session")
def every_type():
    """Most of their fixings and payments lie between quarterly dates."""
    return [
        sc.Forward("forward", expiry=0.7, strike=101, quantity=-1),
        sc.European("european", expiry=0.9, strike=100, option="call"),
        sc.Digital("digital", expiry=1, strike=95, option="put", quantity=10),
        sc.VarianceSwap("variance", expiry=0.95, strike=0.2, fixings=50, quantity=100),
        sc.VarianceSwap("forward variance", start=0.3, expiry=1, strike=0.2, fixings=35, quantity=100),
        sc.Pricer("pricer", expiry=0.8, price=straddle_price, payoff=straddle_payoff),
        sc.ForwardStart("forward start", start=0.4, expiry=1, option="call"),
        sc.Cliquet(
            "cliquet", expiry=1, fixings=5, local_floor=-0.05, local_cap=0.05, global_floor=0, quantity=100
        ),
        sc.Barrier("in", expiry=1, fixings=20, strike=100, option="put", barrier=85, kind="down-and-in"),
        sc.Barrier("out", expiry=1, fixings=20, strike=95, option="call", barrier=125, kind="up-and-out"),
        sc.Asian("asian", expiry=0.9, fixings=9, strike=100, option="call"),
        sc.Autocallable(
            "note", expiry=1, fixings=5, coupon=0.02, protection_level=0.7, memory=True, quantity=20
        ),
        sc.Payoff("lookback", expiry=1, fixings=5, payoff=lookback),
    ]
