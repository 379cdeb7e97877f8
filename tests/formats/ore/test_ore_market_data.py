import numpy as np
import pytest
from scipy.stats import norm


def lines(*quotes):
    return "".join(f"20240304 {each}\n" for each in quotes)


@pytest.mark.parametrize(
    ("term", "is_spot_delta"), [("1Y", True), ("23M", True), ("2Y", False), ("3Y", False)]
)
def test_fx_smiles_have_ores_default_conventions(read, term, is_spot_delta):
    smile = (
        f"FX_OPTION/RATE_LNVOL/USD/JPY/{term}/{each}" for each in ("ATM 0.11", "25RR -0.025", "25BF 0.003")
    )
    quotes = read(lines("FX/RATE/USD/JPY 150", *smile), rate=0.005, dividend=0.05)
    np.testing.assert_allclose(quotes.vol, [0.1255, 0.11, 0.1005])
    deviation = quotes.vol * np.sqrt(quotes.expiry)
    upper = np.log(quotes.forward / quotes.strike) / deviation + deviation / 2
    deltas = norm.cdf(upper * [-1, 1, 1]) * np.exp(-0.05 * quotes.expiry * is_spot_delta)
    np.testing.assert_allclose(deltas[[0, 2]], 0.25)


def test_forwards_between_and_beyond_the_options_are_kept(read):
    forwards = {"6M": 100, "2Y": 94, "5Y": 100, "50Y": 180}
    quoted = [f"EQUITY_FWD/PRICE/X/USD/{term} {level}" for term, level in forwards.items()]
    quoted += [f"EQUITY_OPTION/RATE_LNVOL/X/USD/{term}/ATMF 0.2" for term in ("6M", "5Y", "50Y")]
    quotes = read(lines("EQUITY/PRICE/X/USD 100", *quoted), rate=0.0)
    assert (len(quotes), quotes.left_out) == (2, {"expiry beyond 50 years": 1})
    times = np.array([184, 730, 1826, 18262]) / 365
    np.testing.assert_allclose(quotes.market(anchor=False).forward(times), list(forwards.values()))
