"""Dense layers on LANES columns at a time, without BLAS, so that bits never depend on the batch.

The columns are either LANES separate inputs, or "jets": one input in lane 0, with a partial derivative in
each other lane. Functions that serve both take `jets`, which is None for the former and True for the latter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np

from simcal.kernels import vmath
from simcal.kernels.algebra import Dual, value_of, where
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, lanewise, pack_rows, padded, span, when

BLOCK = 8  # outputs whose weights are stored together
ACTIVATIONS = ("linear", "silu", "elu", "selu", "hard_sigmoid")
_FEATURES = vars(numba.config)["CPU_FEATURES"] or llvmlite.binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512f" in _FEATURES
# Eight packs of sums fit the registers only with AVX-512. The bits are the same either way.
_AT_ONCE = BLOCK if HAS_AVX512 else BLOCK // 2


class Layers(NamedTuple):
    weights: np.ndarray
    plan: np.ndarray
    """Per layer: the offset of its weights, inputs, padded outputs, activation."""


def blocked(matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Reorder an (input, output) matrix and its bias as `products` reads them."""
    both = np.zeros((len(matrix) + 1, padded(len(bias), BLOCK)), np.float32)
    both[0, : len(bias)], both[1:, : len(bias)] = bias, matrix
    return both.reshape(len(both), -1, BLOCK).transpose(1, 0, 2).ravel()


def stacked(matrices: list[np.ndarray], biases: list[np.ndarray], activations: list[str]) -> Layers:
    """Pack a net's (input, output) matrices, biases and activations for the kernels."""
    weights = [blocked(*pair) for pair in zip(matrices, biases, strict=True)]
    offsets = np.cumsum([0, *map(len, weights[:-1])])
    plan = [
        (offset, len(matrix), padded(matrix.shape[1], BLOCK), ACTIVATIONS.index(name))
        for offset, matrix, name in zip(offsets, matrices, activations, strict=True)
    ]
    return Layers(np.concatenate(weights), np.array(plan, np.int64))


def read(pack: Pack, jets: Any) -> Any:
    """Turn a stored pack into a number to compute with: itself, or a `Dual` if it holds jets."""
    return pack if jets is None else Dual.unpack(pack)


def stored(number: Any) -> Pack:
    """Turn a number back into the pack that `read` takes."""
    return number.pack() if isinstance(number, Dual) else number


def products(weights: View, at: Pack, row: Callable[[Pack], Pack], count: Pack, unit: Pack) -> list[Pack]:
    """Compute one block of outputs: bias x `unit` plus the weighted sum of the first `count` rows."""
    totals: list[Cell] = []
    for first in range(0, BLOCK, _AT_ONCE):
        sums = [Cell(unit * weights[at + first + j]) for j in range(_AT_ONCE)]
        for i in span(count):
            value, base = row(i), at + BLOCK * i + (BLOCK + first)
            for j, total in enumerate(sums):
                total.value += value * weights[base + j]
        totals += sums
    return [total.value for total in totals]


def _elu(x: Any, scale: float = 1.0, depth: float = 1.0) -> Any:
    grown = vmath.quick_exp(value_of(x))
    below = Dual(grown, x.slope * grown) if isinstance(x, Dual) else grown
    return where(value_of(x) > 0, x * scale, below * (depth * scale) - depth * scale)


def _silu(x: Any) -> Any:
    gate = 1 / (1 + vmath.quick_exp(-value_of(x)))
    if isinstance(x, Dual):
        return Dual(x.value * gate, x.slope * (gate + x.value * gate * (1 - gate)))
    return x * gate


def _hard_sigmoid(x: Any) -> Any:
    """Clip 0.2 x + 0.5 to [0, 1], as Roeder and Dimitroff's net does. Keras 3 uses the slope 1/6."""
    return where(value_of(x) > 2.5, x * 0 + 1, where(value_of(x) < -2.5, x * 0, x * 0.2 + 0.5))


_FUNCTIONS = (_silu, _elu, lambda x: _elu(x, 1.0507009873554805, 1.6732632423543772), _hard_sigmoid)


@lanewise
def apply_layer(layers: Any, layer: Pack, inputs: View, outputs: View, jets: Any) -> None:
    """Set outputs to activation(inputs @ matrix + bias), on (row, LANES). The bias adds to no derivative."""
    offset, count, size, activation = (layers.plan[layer, j] for j in range(4))
    unit = inputs[0, 0:].like([1] + [int(jets is None)] * (LANES - 1))
    for first in span(size, BLOCK):
        at = offset + first * (count + 1)
        for j, total in enumerate(products(layers.weights, at, lambda i: inputs[i, 0:], count, unit)):
            outputs[first + j, 0:] = total
    for code, function in enumerate(_FUNCTIONS, 1):
        with when(activation.equals(code)):
            for i in span(size):
                outputs[i, 0:] = stored(function(read(outputs[i, 0:], jets)))


@helper
def workspace(layers: Layers, rows: int = 0) -> np.ndarray:
    """Allocate the two buffers (row, LANES) that `forward` needs, with at least `rows` each."""
    for layer in range(len(layers.plan)):
        rows = max(rows, layers.plan[layer, 1], layers.plan[layer, 2])
    return pack_rows(2 * rows).reshape(2, rows, LANES)


@helper
def as_jets(inputs: np.ndarray) -> np.ndarray:
    """Turn one vector into jets (input, LANES), with lane i + 1 for the derivative by input i."""
    lanes = pack_rows(len(inputs))
    for i in range(len(inputs)):
        lanes[i, 0], lanes[i, i + 1] = inputs[i], 1
    return lanes


@helper
def forward(layers: Layers, work: np.ndarray, jets: Any) -> np.ndarray:
    """Run the net on the inputs in work[0], and return the buffer that holds its outputs."""
    source, target = work[0], work[1]
    for layer in range(len(layers.plan)):
        apply_layer(layers, layer, source, target, jets)
        source, target = target, source
    return source


def _transposed(packs: list[Pack]) -> list[Pack]:
    """Transpose LANES packs, by interleaving their halves log2(LANES) times."""
    half = LANES // 2
    low = [lane // 2 + LANES * (lane % 2) for lane in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(packs[:half], packs[half:], strict=True)
        packs = [a.shuffle([lane + shift for lane in low], b) for a, b in pairs for shift in (0, half)]
    return packs


@lanewise
def _transpose(source: View, row: Pack, column: Pack, target: View) -> None:
    for j, pack in enumerate(_transposed([source[row + i, column:] for i in range(LANES)])):
        target[column + j, 0:] = pack


@lanewise
def _transpose_back(source: View, row: Pack, column: Pack, target: View) -> None:
    if target[0, 0:].is_double:  # never reached, but compiled
        return
    for i, pack in enumerate(_transposed([source[column + j, 0:] for j in range(LANES)])):
        target[row + i, column:] = pack


@helper
def gather(rows: np.ndarray, first: int, columns: np.ndarray) -> None:
    """Copy float32 rows from `first` on into the lanes of `columns`. The last row fills spare lanes."""
    count, width = rows.shape
    if width >= LANES and first + LANES <= count:
        for column in range(0, width, LANES):
            _transpose(rows, first, min(column, width - LANES), columns)
    else:
        for lane in range(LANES):
            for column in range(width):
                columns[column, lane] = rows[min(first + lane, count - 1), column]


@helper
def scatter(columns: np.ndarray, rows: np.ndarray, first: int) -> None:
    """Write the lanes of `columns` back to the rows from `first` on, undoing `gather`."""
    count, width = rows.shape
    if width >= LANES and first + LANES <= count and rows.itemsize == 4:
        for column in range(0, width, LANES):
            _transpose_back(columns, first, min(column, width - LANES), rows)
    else:
        for lane in range(min(LANES, count - first)):
            for column in range(width):
                rows[first + lane, column] = columns[column, lane]


@lanewise
def _subtract(rows: View, centre: View) -> None:
    for i in span(centre.shape[0]):
        rows[i, 0:] -= centre[i]


@kernel
def predict(layers: Layers, inputs: np.ndarray, centre: np.ndarray, outputs: np.ndarray) -> None:
    """Fill `outputs` (row, output) from float32 `inputs` (row, input) less `centre`."""
    work = workspace(layers)
    for first in range(0, len(inputs), LANES):
        gather(inputs, first, work[0])
        _subtract(work[0], centre)
        scatter(forward(layers, work, None), outputs, first)


@lanewise
def copy_rows(source: View, target: View, count: Pack) -> None:
    for i in span(count):
        target[i, 0:] = source[i, 0:]
