"""Prefill through torch's flash attention: one call for each segment, merged by log-sum-exp.

A segment's keys are gathered from the pool first, since torch's flash attention takes no block
table. The keys that a chunk's tokens see form a band, which is flash attention's sliding window.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.kernels import records as r
from ringserve.backends.cuda.kernels.flash import gather_keys, merge_segment, rotate_queries
from ringserve.backends.cuda.kernels.launch import ceil_div, launch_with
from ringserve.backends.cuda.kernels.numbers import LOG2_E, NO_SCORE

MAX_KEYS = 8192  # in one call, which bounds the buffer that they are gathered into
_ROWS = 16  # vectors for one program of the kernels around a call


@dataclass(frozen=True, slots=True)
class Band:
    """The tokens and keys of one call.

    By flash attention's rule, its i-th token sees its keys from k - left to k + right, where
    k = i + keys - tokens. A bound of -1 means none.
    """

    segment_address: int
    first_row: int  # in the step
    first_token: int  # in the chunk
    tokens: int
    first_key: int
    keys: int
    left: int = -1
    right: int = -1


def find_bands(
    segment: np.ndarray, address: int, first_row: int, tokens: int, window: int | None
) -> Iterator[Band]:
    """The calls for one chunk and the segment with this record."""
    j = np.arange(tokens)
    lows = np.maximum(segment[r.SEGMENT_OLDEST] + j, 0)
    highs = np.minimum(segment[r.SEGMENT_NEWEST] + j + 1, segment[r.SEGMENT_KEYS])
    if window is not None:
        reach = segment[r.SEGMENT_REACH] + j * segment[r.SEGMENT_MOVES]
        lows = np.maximum(lows, reach - (window - 1))
    for start in range(lows[0], highs[-1], MAX_KEYS):
        low, high = np.maximum(lows, start), np.minimum(highs, start + MAX_KEYS)
        for first, end in _token_runs(low, high):
            count, key, keys = end - first, int(low[first]), int(high[end - 1] - low[first])
            low_moves, high_moves = int(low[end - 1]) - key, int(high[end - 1] - high[first])
            left = keys - 1 - low_moves if low_moves else -1
            right = count - 1 - high_moves if high_moves else -1
            yield Band(address, first_row + first, first, count, key, keys, left, right)


def _token_runs(low: np.ndarray, high: np.ndarray) -> list[tuple[int, int]]:
    """The tokens that see any key, cut so that no call with a bound has more tokens than keys.

    FlashAttention-2 drops a bound that is as large as the number of keys, which is only right then.
    """
    (seeing,) = np.nonzero(low < high)
    if not len(seeing):
        return []
    first, last = int(seeing[0]), int(seeing[-1])
    edges = {first, last + 1}
    if len(seeing) > high[last] - low[first]:
        edges.add(max(first, int(high.searchsorted(high[last]))))  # `high` stops rising
        edges.add(min(last + 1, int(low.searchsorted(low[first], "right"))))  # `low` starts to
    return list(pairwise(sorted(edges)))


@dataclass(frozen=True, kw_only=True)
class FlashPrefill:
    """One layer's calls. Their sizes change from step to step, so they are made when it runs."""

    device: Device
    bands: dict[int, list[Band]]  # of the step that is running, by layer group
    group: int
    attention: dict[str, Any]  # the arguments that `paged_attention` would get
    rotated: Tensor  # [rows, heads, head size]
    gathered: Tensor  # [MAX_KEYS, key or value, KV heads, head size]
    merged: Tensor  # float32, like `rotated`

    def __call__(self) -> None:
        if not (bands := self.bands.get(self.group)):
            return
        rows, sinks = len(self.attention["out"]), self.attention["sink_logits"]
        self.merged[:rows].zero_()
        if sinks is None:
            self.attention["log_sums"][:rows].fill_(NO_SCORE.value)
        else:
            self.attention["log_sums"][:rows].copy_(sinks).mul_(LOG2_E.value)
        for band in bands:
            self._attend(band)

    def _attend(self, band: Band) -> None:
        heads, kv_heads = self.rotated.shape[1], self.gathered.shape[2]
        query_grid = (ceil_div(band.tokens * heads, _ROWS),)
        given = self.attention | {name: getattr(band, name) for name in Band.__slots__}
        given |= {"rotated": self.rotated, "gathered": self.gathered, "merged": self.merged}
        given |= {"HEADS": heads, "ROWS": _ROWS}
        launch_with(rotate_queries, query_grid, given)()
        launch_with(gather_keys, (ceil_div(band.keys, _ROWS), 2 * kv_heads), given)()
        keys, values = self.gathered[: band.keys].unbind(1)
        given["part"], given["part_log_sums"] = self.device.flash_attention(
            self.rotated[: band.tokens], keys, values, given["scale"], band.left, band.right
        )
        launch_with(merge_segment, query_grid, given)()
