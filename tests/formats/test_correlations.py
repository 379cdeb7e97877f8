"""Each way to write correlations in a scenario file gives the same matrix."""

import numpy as np
import pytest

import simcal as sc

MATRIX = [[1, 0.5, 0.3], [0.5, 1, 0.15], [0.3, 0.15, 1]]
MODEL = "model = { name = 'heston', v0 = 0.04, kappa = 1, theta = 0.04, sigma = 0, rho = 0 }"
FILES = {
    "table.csv": "Risk, 2026\n\n;x;ccc;AAA;BBB\nx;1;0;0;0\nBBB;0;0,15;0,5;1\nccc;0;1;;\nAAA;0;0,3;1;\n",
    "percent.csv": "name,AAA,BBB,CCC\nAAA,100,50,30\nBBB,50,100,15\nCCC,30,15,100\n",
    "loadings.csv": "Risk model\nname,sector,market,tech\nCCC,oil,0.3,\nAAA,bank,1,\nBBB,tech,0.5,0.2\n",
    "unknown.csv": "market,name\n0.5,AAA\nN/A,BBB\n0.5,CCC\n",
    "short.csv": "name,AAA,BBB\nAAA,1,0.5\nBBB,0.5,1\n",
}


def read(folder, correlation):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    models = "\n".join(f"underlyings.{name}.{MODEL}" for name in ("AAA", "BBB", "CCC"))
    (folder / "s.toml").write_text(f"paths = 16\ntimes = [0.1]\ndriver_correlation = {correlation}\n{models}")
    return sc.read_scenario(folder / "s.toml").scenario.return_correlation


@pytest.mark.parametrize(
    "correlation",
    [
        MATRIX,
        '{ AAA.BBB = "50%", CCC.AAA = 0.3, BBB.CCC = 0.15 }',
        '"table.csv"',
        '{ file = "percent.csv", unit = "%" }',
        "{ loadings = { AAA = 1, BBB = 0.5, CCC = 0.3 } }",
        '{ Loadings = "loadings.csv" }',
    ],
)
def test_each_form(tmp_path, correlation):
    np.testing.assert_allclose(read(tmp_path, correlation), MATRIX)


def test_one_number(tmp_path):
    np.testing.assert_allclose(read(tmp_path, '"40%"'), 0.4 + 0.6 * np.eye(3))


@pytest.mark.parametrize(
    ("correlation", "message"),
    [
        ('"percent.csv"', 'row 2: AAA .100. is not from -1 to 1: for percentages, give `unit` as "%"'),
        ('"short.csv"', "no column for CCC"),
        ('{ loadings = "short.csv" }', "a title for each factor"),
        ('{ loadings = "unknown.csv" }', "row 3: market 'N/A' is no loading"),
        ('"none.csv"', "cannot read"),
    ],
)
def test_faults_name_their_cause(tmp_path, correlation, message):
    with pytest.raises(sc.InputError, match=message):
        read(tmp_path, correlation)
