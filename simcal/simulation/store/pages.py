"""Rows of float32 numbers in one file, compressed a few rows at a time so that any can be read alone.

A page is five Zstandard frames: a bit for each number that is there, and then each of those numbers' four
bytes in turn. After the frames come their offsets, and last the number of offsets, as little-endian int64.
In memory, a number that is not there is NaN.
"""

from __future__ import annotations

import os
from typing import BinaryIO

import numpy as np
from numcodecs import Zstd

ZSTD = Zstd(level=1, checksum=True)
_ROWS, _FRAMES = 16, 5  # of a page


class PageWriter:
    """This takes rows of `width` numbers, and holds them compressed."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self._content, self._offsets, self._waiting = bytearray(), [0], np.empty((0, width), "<f4")

    def add(self, rows: np.ndarray) -> None:
        self.rows += len(rows)
        waiting = np.concatenate([self._waiting, rows], dtype="<f4")
        whole = len(waiting) // _ROWS * _ROWS
        for first in range(0, whole, _ROWS):
            self._compress(waiting[first : first + _ROWS])
        self._waiting = waiting[whole:].copy()

    def _compress(self, page: np.ndarray) -> None:
        numbers = page.ravel()
        filled = ~np.isnan(numbers)
        planes = np.compress(filled, numbers).view(np.uint8).reshape(-1, 4).T
        for part in (np.packbits(filled), *planes):
            self._content += ZSTD.encode(np.ascontiguousarray(part)) if part.size else b""
            self._offsets.append(len(self._content))

    def finish(self) -> bytearray:
        """Return the file's content."""
        self._compress(
            np.pad(self._waiting, [(0, _ROWS - len(self._waiting)), (0, 0)], constant_values=np.nan)
        )
        self._content += np.array([*self._offsets, len(self._offsets)], "<i8").tobytes()
        return self._content


def read_rows(file: BinaryIO, rows: np.ndarray, width: int) -> np.ndarray:
    """Read some increasing `rows` of a file. Raises OSError or ValueError if what they need is damaged."""
    found = np.empty((len(rows), width), np.float32)
    size = file.seek(-8, os.SEEK_END)
    if not 0 < (count := int.from_bytes(file.read(), "little")) <= size // 8:
        raise ValueError("the offsets are missing")
    file.seek(size - 8 * count)
    offsets = np.frombuffer(file.read(8 * count), "<i8")
    if offsets[0] or offsets[-1] != size - 8 * count or (np.diff(offsets) < 0).any():
        raise ValueError("the offsets are altered")
    for page in np.unique(rows // _ROWS).tolist():
        limits = offsets[page * _FRAMES : (page + 1) * _FRAMES + 1]
        file.seek(limits[0])
        numbers = _page([file.read(length) for length in np.diff(limits)], _ROWS * width)
        wanted = slice(*rows.searchsorted([page * _ROWS, (page + 1) * _ROWS]))
        found[wanted] = numbers.reshape(_ROWS, width)[rows[wanted] % _ROWS]
    return found


def _page(frames: list[bytes], count: int) -> np.ndarray:
    mask, *planes = (np.frombuffer(decompressed(frame) if frame else b"", np.uint8) for frame in frames)
    numbers = np.full(count, np.nan, np.float32)
    numbers[np.flatnonzero(np.unpackbits(mask, count=count))] = np.column_stack(planes).view("<f4")[:, 0]
    return numbers


def decompressed(frame: bytes) -> bytes:
    """Raises ValueError if the frame is damaged."""
    try:
        return ZSTD.decode(frame)
    except (RuntimeError, MemoryError, OverflowError) as error:  # the last two if its stated size is altered
        raise ValueError(str(error)) from None
