"""A step's inputs: one run of int32 words that the host fills and the device gets in one copy.

Sections whose size follows from the step's shape come first, at addresses that a graph can hold.
Lists of any length follow, and the records in the sections give their addresses.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.kernels.records import (
    MERGE_SIZE,
    REQUEST_SIZE,
    RUN_SIZE,
    TILE_SIZE,
    TOKEN_SIZE,
)
from ringserve.backends.cuda.shapes import BatchShape

Words = npt.NDArray[np.int32]
_ALIGNMENT = 4  # words; Triton compiles a kernel anew for a pointer that is not 16-byte aligned
_FIRST_WORDS = 1 << 12


@dataclass(frozen=True)
class GroupSections:
    spare_splits: int
    tokens: slice
    decode_tiles: slice
    merges: slice
    prefill_tiles: slice


class Sections:
    def __init__(self, shape: BatchShape, spare_splits: Sequence[int], num_runs: int = 0) -> None:
        """`spare_splits` has an entry for each layer group."""
        self.size = 0
        self.num_tokens = self._take(1)  # without the padding
        self.probes = self._take(2)  # the address of their records, and their number
        self.token_ids = self._take(shape.tokens)
        self.logits_requests = self._take(shape.logits_requests * int(REQUEST_SIZE))
        self.runs = self._take(num_runs * int(RUN_SIZE))  # of recurrent states
        self.groups = [
            GroupSections(
                spare_splits=spare,
                tokens=self._take(shape.tokens * int(TOKEN_SIZE)),
                decode_tiles=self._take((shape.short_tokens + spare) * int(TILE_SIZE)),
                merges=self._take(shape.short_tokens * int(MERGE_SIZE)),
                prefill_tiles=self._take(shape.tokens * int(TILE_SIZE) * shape.prefill),
            )
            for spare in spare_splits
        ]

    def _take(self, words: int) -> slice:
        start = self.size
        self.size += words + -words % _ALIGNMENT
        return slice(start, start + words)


class StagingBuffer:
    """Pinned memory for one step in flight. All but the first `used` words are zero."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.tensor = device.host_words(_FIRST_WORDS)
        self.words: Words = self.tensor.numpy()
        self.used = 0

    def extend(self, count: int, alignment: int = 1) -> int:
        """Return the address of `count` more words. Earlier views of `words` may be stale."""
        address = self.used + -self.used % alignment
        if address + count > len(self.words):
            tensor = self._device.host_words(1 << (address + count).bit_length())
            tensor.numpy()[: self.used] = self.words[: self.used]
            self.wipe()
            self.tensor, self.words = tensor, tensor.numpy()
        self.used = address + count
        return address

    def add(self, values: "array[int] | array[float] | np.ndarray", alignment: int = 1) -> int:
        """Append the bits of some 32-bit numbers, and return their address."""
        words = np.frombuffer(values, np.int32)  # a view: numpy gets no copy of token ids to keep
        address = self.extend(len(words), alignment)
        self.words[address : self.used] = words
        return address

    def table(self, section: slice, columns: int) -> Words:
        return self.words[section].reshape(-1, int(columns))

    def wipe(self) -> None:
        self.words[: self.used] = 0
        self.used = 0
