"""Integrates the spread that collateral earns over the overnight rate, which gives ColVA."""

from __future__ import annotations

import numpy as np

from simcal.risk.exposure.collateral import Held
from simcal.risk.exposure.columns import add_rows
from simcal.risk.exposure.instants import payment_events
from simcal.risk.exposure.netting import Group
from simcal.risk.exposure.transfers import NetValue


def spread_cost(group: Group, start: np.ndarray, stop: np.ndarray, cash: np.ndarray) -> np.ndarray:
    """Return what it costs to hold the discounted `cash` (set, path) from each set's `start` to `stop`."""
    start, stop = np.minimum(start, group.stops), np.minimum(stop, group.stops)
    weights = (stop - start) * group.survivals(np.arange(len(start)), (start + stop) / 2).prod(axis=0)
    return weights[:, None] * cash * np.where(cash > 0, group.spreads[0], group.spreads[1])


def spread_cost_between(
    group: Group,
    values: tuple[NetValue, NetValue],
    held: Held,
    payments: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> np.ndarray:
    """Return the cost (set, path) between two default dates a and b. `held` is the collateral at a.

    `payments` are the ranks, times and discounted amounts of those in between. Collateral jumps with each of
    them, so every stretch between two counts at its middle, where the set's gain is blended as in `blends`.
    """
    (a, b), (ranks, times, amounts) = values, payments
    events, places = payment_events(group, np.repeat([a.time, b.time], 2), ranks, times)
    counts, payers = np.diff(events.starts), group.set_of[ranks]
    gain, paid, total = b.net - a.net, np.zeros_like(a.net), np.zeros_like(a.net)
    add_rows(gain, payers, amounts)
    cuts = np.full((counts.max() + 2, len(counts)), b.time)
    cuts[0], cuts[places + 1, payers] = a.time, events.times[events.starts[payers] + places]
    lengths, unit = np.clip(group.maturities, a.time, b.time) - a.time, (a.unit + b.unit) / 2
    for k, (start, stop) in enumerate(zip(cuts[:-1], cuts[1:], strict=True)):  # noqa: RUF007
        passed = (start + np.minimum(stop, group.stops)) / 2 - a.time
        shares = np.sqrt(np.clip(passed / np.where(lengths, lengths, 1), 0, 1))
        due = group.worth(group.due((a.net + shares[:, None] * gain - paid) / unit)) * unit
        total += spread_cost(group, start, stop, due + held.spare)
        add_rows(paid, np.where(places == k, payers, -1), amounts)
    return total
