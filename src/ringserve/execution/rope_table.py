"""Cosines and sines for any position."""

import functools
import math
from array import array

import numpy as np
import numpy.typing as npt

from ringserve.models.rope import Rope

_TURN = 1 << 64
# A step leaves the CPU's caches cold, and numpy then takes 0.09 ms for even one row. So a step
# with few rows takes them from pages, which hold the rows of its next positions too.
_FEW_ROWS = 32
_PAGE_ROWS = 32
_PAGES = 2 * _FEW_ROWS


class RopeTable:
    """Computes a step's rows, since no stored table reaches the positions of an endless stream.

    A frequency is held in 2^-64ths of a turn, so its product with a position drops the whole
    turns by overflowing. The float64 angle that is left is as exact at 10^18 as at 1; a plain
    float64 product would be off by 1e-4 at 10^12, and slower to take the sine of.
    """

    def __init__(self, rope: Rope) -> None:
        self.query_scaling = rope.query_scaling
        self._amplitude = rope.amplitude
        self._width = 2 * len(rope.frequencies)
        self._steps = _fixed_point(rope.frequencies)
        self._long_steps = _fixed_point(rope.long_frequencies or rope.frequencies)
        self._page = functools.lru_cache(_PAGES)(self._compute_page)

    def rows(self, positions: "array[int]", long_rows: list[slice]) -> npt.NDArray[np.float32]:
        """Return [positions, cosines and sines]; `long_rows` take longrope's long factors."""
        if long_rows or len(positions) > _FEW_ROWS:
            return self._compute(np.frombuffer(positions, np.int64), long_rows)
        rows = [self._page(at // _PAGE_ROWS)[at % _PAGE_ROWS] for at in positions]
        return np.ndarray((len(rows), self._width), np.float32, bytearray().join(rows))

    def _compute_page(self, number: int) -> list[bytes]:
        positions = number * _PAGE_ROWS + np.arange(_PAGE_ROWS)
        return [row.tobytes() for row in self._compute(positions, [])]

    def _compute(
        self, positions: npt.NDArray[np.int64], long_rows: list[slice]
    ) -> npt.NDArray[np.float32]:
        column = positions[:, None]
        phases = column * self._steps
        for rows in long_rows:
            phases[rows] = column[rows] * self._long_steps
        angles = phases * (math.tau / _TURN)
        table = np.concatenate((np.cos(angles), np.sin(angles)), axis=1)
        if self._amplitude != 1:
            table *= self._amplitude
        return table.astype(np.float32)


def _fixed_point(frequencies: tuple[float, ...]) -> npt.NDArray[np.int64]:
    steps = [round(frequency / math.tau * _TURN) % _TURN for frequency in frequencies]
    return np.array(steps, np.uint64).view(np.int64)
