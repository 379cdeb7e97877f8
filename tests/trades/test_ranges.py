"""Interval arithmetic must hold whatever the expressions come to on any spots."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from simcal.trades.expressions import Expression
from simcal.trades.ranges import ranges_of

OPERATIONS = [
    np.add,
    np.subtract,
    np.multiply,
    np.divide,
    np.maximum,
    np.minimum,
    lambda a, b: np.where(a < b, a, b * 0.5),
    lambda a, b: (a <= b) * b,
]
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99))


def in_order(node):
    earlier = (each for arg in node.args if type(arg) is Expression for each in in_order(arg))
    return [*earlier, node]


@given(st.lists(STEPS, min_size=1, max_size=6))
def test_values_lie_within_their_ranges(steps):
    spots = np.exp(np.random.default_rng(0).normal(size=(2, 200)))
    pairs = [(Expression("spot", ()), each) for each in spots] + [
        (x, np.full(200, x)) for x in (-2.0, 0.5, 3.0)
    ]
    with np.errstate(all="ignore"):
        for operation, i, j in steps:
            (a, x), (b, y) = pairs[i % len(pairs)], pairs[j % len(pairs)]
            if np.isfinite(values := operation(x, y)).all():
                pairs.append((operation(a, b), values))
    for node, values in (each for each in pairs if type(each[0]) is Expression):
        low, high = ranges_of(in_order(node))[node.number]
        assert low - 1e-9 <= values.min()
        assert values.max() <= high + 1e-9


def test_a_capped_and_floored_return_has_its_cap_and_floor():
    node = 2 * np.clip(Expression("spot", ()) / Expression("spot", ()) - 1, -0.25, 0.5)
    assert ranges_of(in_order(node))[node.number] == (-0.5, 1)
