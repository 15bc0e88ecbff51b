"""Comparing long texts and arrays of token ids."""

from collections.abc import Sequence
from typing import Any


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences of one type have in common at their start.

    It bisects, so that the items are compared in C.
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
