"""Implied vols from the moments M(p) = E[(S / F)^p] of any model, for many smiles at once.

With k = ln(K / F), the integral of M(p) exp((1 - p) k) / (p (p - 1)) / (2 pi i) up a vertical line is the
call if the line lies right of 1, and the put if it lies left of 0. Lines near the saddle point keep the
relative error small in the wings (Lord and Kahl, 2007). A line is cut into panels that double in length, and
one is halved until a Legendre series resolves it. The series is integrated against exp(-i k Im p) exactly, as
in Filon's method, so slowly decaying moments and far strikes need few panels.

A "ladder" lists a smile's candidate lines by where they cross the real axis, and a "rung" is one of them.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

from simcal.kernels.black import deviation_of
from simcal.kernels.jit import helper, kernel

LogMoments = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""ln M(p) from the numbers (n,) of smiles and complex p (n, ORDER). At a real p where M is infinite, its real
part is infinite or NaN."""

ORDER = 16
_NODES, _WEIGHTS = legendre.leggauss(ORDER)
_TO_SERIES = np.ascontiguousarray((legendre.legvander(_NODES, ORDER - 1) * _WEIGHTS[:, None]).T)
_TO_SERIES *= np.arange(ORDER)[:, None] + 0.5
_RUNGS = 2.0 ** np.linspace(-4, 7, ORDER)  # candidate lines, in units of 1 / deviation from a pole
_RISE = 7.0  # strikes share a line whose integrand is within exp(_RISE) of their lowest
_ZOOMS = 4
_FIRST_PANELS = 4
_MAX_PANELS = 1500  # of a line
_TRUSTED = 1e-3  # the largest estimated relative error of a price that is given
_LONGEST_SMILE = 64
_BLOCK = 2**14  # strikes priced together, which bounds the memory


def deviations(
    log_moments: LogMoments, log_strikes: np.ndarray, *, tolerance: float = 1e-10, wings: bool = True
) -> np.ndarray:
    """Invert the moments to vol x sqrt(expiry) at `log_strikes` (smile, strike).

    The result is NaN for a NaN strike, or where no price is resolved.

    Without `wings`, only Re p = 1/2 is used, where every model has moments. The `tolerance` is then absolute,
    so strikes beyond about five deviations are NaN.
    """
    prices, size = np.full(log_strikes.shape, np.nan), max(_BLOCK // max(log_strikes.shape[1], 1), 1)
    with np.errstate(all="ignore"):
        for first in range(0, len(log_strikes), size):
            smiles = np.arange(first, min(first + size, len(log_strikes)))
            ladder = np.full((len(smiles), 1), 0.5)
            at_half = _on_axis(log_moments, smiles, ladder.repeat(ORDER, axis=1))[:, :1]
            units = 1 / np.sqrt(-8 * at_half)  # of Black's model, for which ln M(1/2) = -variance / 8
            logs = at_half
            for side in (-units * _RUNGS, 1 + units * _RUNGS) if wings else ():
                ladder = np.hstack([ladder, side])
                logs = np.hstack([logs, _on_axis(log_moments, smiles, side)])
            strikes = log_strikes[smiles]
            found = _log_prices(log_moments, smiles, strikes, ladder, logs, units[:, 0], tolerance)
            if wings:
                _zoom(log_moments, smiles, strikes, ladder, logs, units[:, 0], tolerance, found)
            prices[smiles] = found
    return deviation_of(log_strikes, prices)


def by_smile(
    price: Callable[[np.ndarray, np.ndarray], np.ndarray], expiry: np.ndarray, log_strike: np.ndarray
) -> np.ndarray:
    """Group points that broadcast into smiles, and return their vols.

    `price(expiries, log_strikes)` gets the shapes (smile,) and (smile, strike).
    """
    expiry, log_strike = np.broadcast_arrays(expiry, log_strike)
    if not expiry.size:
        return np.empty(expiry.shape)
    order = np.lexsort((log_strike.ravel(), expiry.ravel()))
    times = expiry.ravel()[order]
    # A long smile is cut into several, so that padding the short ones costs little.
    columns = (np.arange(len(times)) - np.searchsorted(times, times)) % _LONGEST_SMILE
    smiles = np.cumsum(columns == 0) - 1
    strikes, vols = np.full((smiles[-1] + 1, columns.max() + 1), np.nan), np.empty(expiry.size)
    strikes[smiles, columns] = log_strike.ravel()[order]
    vols[order] = price(times[columns == 0], strikes)[smiles, columns]
    return vols.reshape(expiry.shape)[()]


def _on_axis(log_moments: LogMoments, smiles: np.ndarray, ladder: np.ndarray) -> np.ndarray:
    """Evaluate ln M at real points that lead away from a pole. It is infinite once a moment explodes."""
    logs = log_moments(smiles, ladder.astype(complex)).real
    return np.where(np.logical_and.accumulate(np.isfinite(logs), axis=1), logs, np.inf)


def _heights(strikes: np.ndarray, ladder: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Return the log of the integrand at the real points of `ladder`, as (smile, point, strike)."""
    at_the_money = logs - np.log(abs(ladder * (ladder - 1)))
    heights = at_the_money[..., None] + (1 - ladder[..., None]) * strikes[:, None]
    return np.where(np.isnan(heights), np.inf, heights)


def _zoom(
    log_moments: LogMoments,
    smiles: np.ndarray,
    strikes: np.ndarray,
    ladder: np.ndarray,
    logs: np.ndarray,
    units: np.ndarray,
    tolerance: float,
    prices: np.ndarray,
) -> None:
    """Give each strike that has no price yet a line of its own, next to its saddle point."""
    rows, columns = np.nonzero(np.isnan(prices) & np.isfinite(strikes) & np.isfinite(units)[:, None])
    if not len(rows):
        return
    smiles, strikes, units = smiles[rows], strikes[rows, columns, None], units[rows]
    right, each = strikes > 0, np.arange(len(rows))
    # The logarithm of the distance from the pole is searched.
    low, high = (np.log(units[:, None]) + end for end in (-12, 12))
    for _ in range(_ZOOMS):
        spacing = (high - low) / (ORDER - 1)
        distances = low + spacing * np.arange(ORDER)
        ladder = np.where(right, 1 + np.exp(distances), -np.exp(distances))
        logs = _on_axis(log_moments, smiles, ladder)
        heights = _heights(strikes, ladder, logs)[..., 0]
        best = distances[each, heights.argmin(axis=1), None]
        low, high = best - spacing, best + spacing
    prices[rows, columns] = _log_prices(log_moments, smiles, strikes, ladder, logs, units, tolerance)[:, 0]


def _log_prices(
    log_moments: LogMoments,
    smiles: np.ndarray,
    strikes: np.ndarray,
    ladder: np.ndarray,
    logs: np.ndarray,
    units: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Integrate for log out-of-the-money prices, on as few vertical lines as serve all the strikes.

    Each line crosses the real axis at a point of `ladder`.
    """
    heights = _heights(strikes, ladder, logs)
    lowest = heights.min(axis=1, keepdims=True)
    rises, rungs = heights - lowest, np.full(strikes.shape, -1)
    near = rises < _RISE
    while (waiting := near & (rungs < 0)[:, None]).any():
        rung = np.where(waiting, 1 - rises / (2 * _RISE), 0).sum(axis=2).argmax(axis=1)
        rungs = np.where(waiting[np.arange(len(smiles)), rung], rung[:, None], rungs)
    rows, rung = np.nonzero((rungs[:, None] == np.arange(ladder.shape[1])[:, None]).any(axis=2))
    members, centres = rungs[rows] == rung[:, None], ladder[rows, rung]
    k = np.where(members, strikes[rows], np.nan)
    widths = np.minimum(np.minimum(abs(centres), abs(centres - 1)), 2 * units[rows])
    totals, errors = _integrals(log_moments, smiles[rows], centres, logs[rows, rung], widths, k, tolerance)
    centres, scales = centres[:, None], heights[rows, rung]
    # The residues of the poles between the line and the out-of-the-money side.
    residues = np.where(
        k >= 0, (centres < 1) - (centres < 0) * np.exp(k), (centres > 0) * np.exp(k) - (centres > 1)
    )
    totals += np.where(residues != 0, residues * np.exp(-scales), 0)
    found = np.where(errors[:, None] < _TRUSTED * totals, scales + np.log(totals), np.nan)
    prices = np.full(strikes.shape, np.nan)
    line, column = np.nonzero(members)
    prices[rows[line], column] = found[line, column]
    return prices


def _integrals(
    log_moments: LogMoments,
    smiles: np.ndarray,
    centres: np.ndarray,
    logs: np.ndarray,
    widths: np.ndarray,
    strikes: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Integrate along each line, and return the integrals (line, strike) and their error.

    Both are relative to the integrand's size on the real axis.
    """
    totals, errors = np.zeros(strikes.shape), np.zeros(len(smiles))
    edges = widths[:, None] * (2.0 ** np.arange(_FIRST_PANELS + 1) - 1)
    lines = np.arange(len(smiles)).repeat(_FIRST_PANELS)
    panels = np.column_stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()])
    ends, counts = edges[:, -1].copy(), np.zeros(len(smiles), np.int64)
    shifts = logs - np.log(abs(centres * (centres - 1)))
    while len(lines):
        middles, halves = panels.mean(axis=1, keepdims=True), 0.5 * np.diff(panels, axis=1)
        p = centres[lines, None] + 1j * (middles + halves * _NODES)
        values = np.ascontiguousarray(log_moments(smiles[lines], p) - shifts[lines, None])
        lines, panels = _add_panels(
            lines, panels, p, values, strikes, tolerance * widths, ends, counts, totals, errors
        )
    return totals, errors + 1e-15 * widths * (1 + abs(logs))


@helper
def _bessel(x: float, sine: float, cosine: float, out: np.ndarray) -> None:
    """Fill `out` with the spherical Bessel functions j_0(x), j_1(x), ..., by the stable recurrence."""
    if abs(x) > ORDER:
        before, out[0] = cosine / x, sine / x
        for n in range(1, ORDER):
            before, out[n] = out[n - 1], (2 * n - 1) / x * out[n - 1] - before
        return
    above, value = 0.0, 1.0  # proportional to j_n / x^n
    for n in range(ORDER + 6 + int(1.3 * abs(x)), -1, -1):
        if n < ORDER:
            out[n] = value
        above, value = value, (2 * n + 1) * value - x * x * above
    scale = 1 / (value * cosine + x * above * sine)
    for n in range(ORDER):
        out[n] *= scale
        scale *= x


@kernel
def _add_panels(
    lines: np.ndarray,
    panels: np.ndarray,
    p: np.ndarray,
    logs: np.ndarray,
    strikes: np.ndarray,
    allowed: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    errors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Add the resolved panels to `totals`. Returns the next ones: halves of the rest, and extensions."""
    next_lines, next_panels, count = np.empty(4 * len(lines), np.int64), np.empty((4 * len(lines), 2)), 0
    values, series, bessel = np.empty(ORDER, np.complex128), np.empty(ORDER, np.complex128), np.empty(ORDER)
    for i in range(len(lines)):
        line, start, stop = lines[i], panels[i, 0], panels[i, 1]
        middle, half = 0.5 * (start + stop), 0.5 * (stop - start)
        # The moments' own mean oscillation joins the strike's.
        turn = (logs[i, -1].imag - logs[i, 0].imag) / (2 * _NODES[-1])
        turn, size = turn if math.isfinite(turn) else 0.0, 0.0
        for j in range(ORDER):
            values[j] = np.exp(logs[i, j] - 1j * turn * _NODES[j]) / (p[i, j] * (p[i, j] - 1))
            size = max(size, abs(values[j].real) + abs(values[j].imag))
        for n in range(ORDER):
            real = imag = 0.0
            for j in range(ORDER):
                real += _TO_SERIES[n, j] * values[j].real
                imag += _TO_SERIES[n, j] * values[j].imag
            series[n] = complex(real, imag)
        error = half * (abs(series[-1]) + abs(series[-2]))
        counts[line] += 1
        spare = counts[line] < _MAX_PANELS and math.isfinite(error)
        if stop == ends[line]:
            if spare and size * stop > allowed[line]:
                for _ in range(2):
                    next_lines[count], next_panels[count, 0] = line, ends[line]
                    ends[line] *= 2
                    next_panels[count, 1] = ends[line]
                    count += 1
            else:
                errors[line] += size * stop
                ends[line] = -1.0
        if spare and error > allowed[line]:
            for left, right in ((start, middle), (middle, stop)):
                next_lines[count], next_panels[count, 0], next_panels[count, 1] = line, left, right
                count += 1
            continue
        errors[line] += error
        for column in range(strikes.shape[1]):
            k = strikes[line, column]
            if math.isnan(k):
                continue
            # The integral of P_n(x) exp(i w x) over [-1, 1] is 2 i^n j_n(w).
            w, total = turn - k * half, 0j
            _bessel(w, math.sin(w), math.cos(w), bessel)
            for n in range(ORDER - 1, -1, -1):
                total = complex(
                    series[n].real * bessel[n] - total.imag, series[n].imag * bessel[n] + total.real
                )
            along = total.real * math.cos(k * middle) + total.imag * math.sin(k * middle)
            totals[line, column] += 2 * half / math.pi * along
    return next_lines[:count], next_panels[:count]
