import pytest

import simcal as sc
from simcal.report import findings

ROUGH = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
CLIQUET = sc.Cliquet(
    "cliquet", expiry=2, fixings=8, local_floor=-0.03, local_cap=0.03, global_floor=0, quantity=1e7
)
# Heston misprices this too, but its value is the surface's.
DIGITAL = sc.Digital("digital", expiry=2, strike=90, option="put", quantity=1e7)


def model_risk(world, tmp_path):
    book = sc.Portfolio([DIGITAL, CLIQUET], pricing=sc.Pricing(pilot_paths=512))
    run = sc.simulate(world, [0.25], 64, calibrator=sc.DirectNet(sc.Heston), portfolio=book).compute()
    sc.write_report(run, tmp_path / "report.html")
    (check,) = (
        each
        for each in findings.checks(run, sc.exposure_of(run), None)
        if "under the scenario model" in each.name
    )
    return check, (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_trade_on_forward_skew_is_named_with_its_amount_before_any_path_has_drifted(tmp_path):
    check, page = model_risk(ROUGH, tmp_path)
    assert check.result.replace("+-", "±") in page
    assert check.advice
    assert check.result.endswith("on cliquet")
    assert "digital" not in check.result
    spots = next(sc.Scenario(ROUGH, [2], fixings=[i / 4 for i in range(1, 9)]).steps(2**14))[
        "underlying"
    ].fixings
    returns = (spots[:, 1:] / spots[:, :-1] - 1).clip(-0.03, 0.03).sum(axis=1)
    paid = 1e7 * (returns + (spots[:, 0] / 100 - 1).clip(-0.03, 0.03)).clip(0).mean()
    book = sc.Portfolio([CLIQUET], pricing=sc.Pricing(pilot_paths=512))
    value = sc.Valuation(book, sc.Scenario(ROUGH, [0.25]), sc.DirectNet(sc.Heston)).day0.value[0]
    assert float(check.result.split()[0].replace(",", "")) == pytest.approx(value - paid, abs=0.02 * paid)


@pytest.mark.slow
def test_a_pricing_model_that_is_the_scenarios_asks_for_no_attention(heston, tmp_path):
    assert not model_risk(heston, tmp_path)[0].advice
