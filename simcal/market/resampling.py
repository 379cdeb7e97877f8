"""Many smiles with strikes and expiries of their own, read on one grid."""

import numpy as np

from simcal.kernels.jit import helper, kernel

_NEARLY = 0.1  # by this share an expiry may miss the wanted one, as a month of 28 or 33 days does
Z = np.union1d(np.arange(-6, 5) / 2, [-0.75, -0.25, -0.125, 0.125, 0.25, 0.75])
"""Where a history's smiles are kept. Strikes from 90% to 110% reach only the inner ones at long expiries."""


def smiles_at(
    smiles: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray, vols: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """Return the vols (smile, z), with NaN beyond a smile's quotes or where those do not reach the money.

    Quote i belongs to smile number smiles[i], which has expiries[smiles[i]] years to go. Quotes come in any
    order. Those with the same strike are averaged, and those with a NaN are passed over.
    """
    known = np.isfinite(log_strikes) & np.isfinite(vols)
    points, places = np.unique(smiles[known] + 1j * log_strikes[known].round(9), return_inverse=True)
    means = np.bincount(places, vols[known], len(points)) / np.bincount(places, minlength=len(points))
    starts = points.real.searchsorted(np.arange(len(expiries) + 1))
    return _smiles_at(starts, np.sqrt(expiries), points.imag.copy(), means, z.astype(float))


@helper
def _slope(strikes: np.ndarray, vols: np.ndarray, i: int) -> float:
    """Return the slope at strike i of the parabola through the three nearest quotes."""
    if len(strikes) == 2:
        return (vols[1] - vols[0]) / (strikes[1] - strikes[0])
    j = min(max(i, 1), len(strikes) - 2)
    before = (vols[j] - vols[j - 1]) / (strikes[j] - strikes[j - 1])
    after = (vols[j + 1] - vols[j]) / (strikes[j + 1] - strikes[j])
    bend = (after - before) / (strikes[j + 1] - strikes[j - 1])
    return before + bend * (2 * strikes[i] - strikes[j - 1] - strikes[j])


@helper
def _vol_at(strikes: np.ndarray, vols: np.ndarray, strike: float) -> float:
    """Interpolate by a local cubic. Its slopes are bounded, so noise between close strikes cannot spread."""
    if len(strikes) < 2 or not strikes[0] - 1e-6 <= strike <= strikes[-1] + 1e-6:
        return np.nan
    i = min(max(int(np.searchsorted(strikes, strike)) - 1, 0), len(strikes) - 2)
    width, rise = strikes[i + 1] - strikes[i], vols[i + 1] - vols[i]
    share, most = (strike - strikes[i]) / width, abs(rise) + 0.05 * min(vols[i], vols[i + 1])
    leaving = min(max(_slope(strikes, vols, i) * width - rise, -most), most)
    arriving = min(max(_slope(strikes, vols, i + 1) * width - rise, -most), most)
    return vols[i] + share * (rise + (1 - share) * ((1 - share) * leaving - share * arriving))


@kernel
def _smiles_at(
    starts: np.ndarray, roots: np.ndarray, log_strikes: np.ndarray, vols: np.ndarray, z: np.ndarray
) -> np.ndarray:
    found = np.empty((len(roots), len(z)))
    for smile in range(len(roots)):
        strikes, own = log_strikes[starts[smile] : starts[smile + 1]], vols[starts[smile] : starts[smile + 1]]
        deviation = _vol_at(strikes, own, 0.0) * roots[smile]
        for j in range(len(z)):
            found[smile, j] = _vol_at(strikes, own, z[j] * deviation)
    return found


@kernel
def between_expiries(
    dates: np.ndarray, expiries: np.ndarray, smiles: np.ndarray, count: int, wanted: np.ndarray
) -> np.ndarray:
    """Return surfaces (date, wanted expiry, z), from `smiles` (smile, z) in order of their date and expiry.

    Total variance is linear between the nearest smiles that have a vol at that z. Just outside their
    expiries, the nearest one's vol stands.
    """
    found = np.full((count, len(wanted), smiles.shape[1]), np.nan)
    starts = np.searchsorted(dates, np.arange(count + 1))
    for date in range(count):
        for j in range(smiles.shape[1]):
            vols = smiles[starts[date] : starts[date + 1], j]
            times, vols = expiries[starts[date] : starts[date + 1]][~np.isnan(vols)], vols[~np.isnan(vols)]
            for i, expiry in enumerate(wanted):
                later = np.searchsorted(times, expiry)
                if 0 < later < len(times):
                    share = (expiry - times[later - 1]) / (times[later] - times[later - 1])
                    before, after = vols[later - 1] ** 2 * times[later - 1], vols[later] ** 2 * times[later]
                    found[date, i, j] = np.sqrt((before + share * (after - before)) / expiry)
                elif len(times) and abs(times[later - (later > 0)] / expiry - 1) <= _NEARLY:
                    found[date, i, j] = vols[later - (later > 0)]
    return found
