import pytest

import simcal as sc
from simcal.trades import expressions


def value(script):
    scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.05, 0.5, -0.7), [1])
    return sc.Valuation(sc.Portfolio([sc.Contract("c", expiry=1, script=script)]), scenario).day0.value


@pytest.mark.parametrize("step", [lambda c: c.spot(1) + 1, lambda c: c.pay(1, 1), lambda c: c.end(False)])
def test_a_huge_contract_is_stopped_at_the_limit_and_not_when_it_is_built(monkeypatch, step):
    def script(c):
        for count in range(10_000):
            steps.append(count)
            step(c)

    steps = []
    monkeypatch.setattr(expressions, "MAX_OPERATIONS", 100)
    with pytest.raises(sc.InputError, match=r"trade 'c'.*over 100 operations"):
        value(script)
    assert len(steps) <= 101


@pytest.mark.parametrize("time", [float("nan"), "2025-01-02", None])
def test_a_time_that_is_no_number_is_refused(time):
    for script in (lambda c: c.pay(time, 1), lambda c: c.pay(1, c.interest(time, 1))):
        with pytest.raises(sc.InputError, match=r"trade 'c'.*in years.*finite number"):
            value(script)
