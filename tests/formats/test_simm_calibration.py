import pytest

import simcal as sc


@pytest.mark.parametrize(
    ("place", "text", "cause"),
    [
        ("Equity/Correlations/IntraBucket/Correlation", "18", "correlation 18 at Equity.*0.18 for 18%"),
        ("InterestRate/Correlations/Outer", "-24", "as decimals"),
        ("RiskClassCorrelations/Correlation", "1.5", "as decimals"),
        ("Equity/RiskWeights/Delta/Weight", "-25", "above 0"),
        ("FX/ConcentrationThresholds/Delta/Threshold", "0", "above 0"),
        ("/".join("a" * 30_000), "1", "nested more than"),
    ],
    ids=lambda value: value[:20],
)
def test_an_impossible_calibration_is_refused(tmp_path, place, text, cause):
    for tag in reversed(["SIMMCalibration", *place.split("/")]):
        text = f"<{tag}>{text}</{tag}>"
    (tmp_path / "simm.xml").write_text(text)
    with pytest.raises(sc.InputError, match=cause):
        sc.Simm(tmp_path / "simm.xml")
