"""The Bates surrogate's features and domain: Heston's, and the count and size of the jumps."""

from collections.abc import Callable
from typing import Any

from simcal.kernels.algebra import expm1, log, log1p, value_of
from simcal.kernels.simd import Pack, View
from simcal.models.heston.surrogate import HestonSurrogate

MAX_SHARE = 0.92  # of the jumps in the ATM variance
MAX_REACH = 60.0  # a jump's size, in deviations of the smile
MAX_COUNT = 250.0  # expected jumps


class BatesSurrogate(HestonSurrogate):
    FEATURES = 21

    def features(
        self: Any, params: View, index: Pack, read: Callable[[Pack], Any]
    ) -> tuple[list[Any], Any, Pack]:
        """Return the net's inputs, the deviation that scales its output, and whether it is in its domain.

        `count` is the expected number of jumps, and `size` the root mean square of one.

        `reach` is that size in deviations of the smile, and `share` the jumps' part of the ATM variance.
        """
        diffusion, spread, inside = HestonSurrogate.features(self, params, index, read)
        intensity, mean, vol = (read(params[row, 0:]) for row in range(5, 8))
        count, base = intensity * self.expiries[index], spread * spread
        size = (mean * mean + vol * vol + 1e-4 * base).sqrt()
        variance, frequent = count * size * size, count / (1 + count)
        reach = size / (base + variance * frequent).sqrt()
        # Rare, large jumps add much less to the ATM variance than to the total.
        felt = variance / (1 + 0.4 * reach)
        deviation, share = (base + felt).sqrt(), felt / (base + felt)
        drift = count * expm1(mean + 0.5 * vol * vol) / deviation
        features = [1 - (1 - diffusion[0]) * (1 - share), *diffusion[1:], share, log(share + 0.003)]
        features += [log(1.02 - share), log1p(reach), 1 / (1 + reach), mean / size, vol * vol / (size * size)]
        features += [log(count + 0.003), frequent, drift / (1 + drift * drift).sqrt(), size / (1 + size)]
        for number, limit in ((share, MAX_SHARE), (reach, MAX_REACH), (count, MAX_COUNT)):
            inside &= value_of(number) <= limit
        return features, deviation, inside
