"""Normal numbers keyed by (seed, stream, path, step).

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3", 2011), followed by Box-Muller in float32. Its normals reach 6.6 standard deviations.
"""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import F32, I32, I64, LANES, Pack, View, blank_rows, lanewise, padded, span


def philox(counter: list[Pack], key: list[Pack]) -> list[Pack]:
    """Generate four random 32-bit words from four counter words and two key words."""
    # Words stay in 64-bit lanes, where a 32 x 32 bit product is one instruction.
    a, b, c, d = (word.astype(I64) for word in counter)
    first, second = key
    for _ in range(10):
        upper, lower = (a & 0xFFFFFFFF) * 0xD2511F53, (c & 0xFFFFFFFF) * 0xCD9E8D57
        a, b, c, d = (lower >> 32) ^ b ^ first, lower, (upper >> 32) ^ d ^ second, upper
        first, second = first + 0x9E3779B9, second + 0xBB67AE85
    return [word.astype(I32) for word in (a, b, c, d)]


def normal_pair(radius_bits: Pack, angle_bits: Pack) -> tuple[Pack, Pack]:
    uniform = ((radius_bits >> 1).astype(F32) + 0.5) * 2.0**-31
    radius = (-2 * vmath.log(uniform)).sqrt()
    sine, cosine = vmath.sincos(angle_bits.astype(F32) * (math.pi * 2.0**-31))
    return radius * cosine, radius * sine


@lanewise
def fill_tile(out: View, seed: Pack, stream: Pack, first_path: Pack, first_draw: Pack) -> None:
    """Fill (draw, LANES) for LANES paths. The first draw and the count are multiples of four."""
    blank = stream.astype(I32).broadcast(LANES)
    paths = blank.lane_numbers() + first_path
    for draw in span(out.shape[0], 4):
        counter = [paths, blank.like((first_draw + draw) >> 2), blank, blank.like(stream >> 32)]
        for row, word in enumerate(philox(counter, [seed, seed >> 32])):
            out[draw + row, 0:] = word.reinterpret()
    for draw in span(out.shape[0], 2):
        bits = out[draw, 0:].reinterpret(), out[draw + 1, 0:].reinterpret()
        out[draw, 0:], out[draw + 1, 0:] = normal_pair(*bits)


@kernel
def _fill(out: np.ndarray, seed: int, stream: int, first_path: int, first_draw: int) -> None:
    for tile in range(len(out)):
        fill_tile(out[tile], seed, stream, first_path + tile * LANES, first_draw)


def normals(seed: int, stream: int, paths: range, draws: range) -> tuple[np.ndarray, int]:
    """Draw float32 normals (tile, draw, LANES), and return them with the row at which `draws` starts."""
    skipped = draws.start % 4
    tiles, rows = padded(len(paths)) // LANES, padded(len(draws) + skipped, 4)
    out = blank_rows(tiles * rows).reshape(tiles, rows, LANES)
    _fill(out, seed, stream, paths.start, draws.start - skipped)
    return out, skipped


def by_path(tiles: np.ndarray, count: int) -> np.ndarray:
    """Rearrange (tile, row, LANES) as (row, path), without the padding."""
    return tiles.transpose(1, 0, 2).reshape(tiles.shape[1], len(tiles) * LANES)[:, :count]
