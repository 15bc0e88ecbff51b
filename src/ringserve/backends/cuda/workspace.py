"""Every buffer that a step reads or writes, apart from the weights and the pool.

All are made for the largest step and then kept. So a graph's addresses stay valid, a step
allocates nothing, and wiping reaches every activation, as it could not in torch's allocator.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ringserve.backends.cuda.flash import Band
from ringserve.backends.cuda.gpu import Call, Device
from ringserve.backends.cuda.kernels.records import RESULT_SIZE
from ringserve.backends.cuda.kernels.rows import Encoding


@dataclass(eq=False)
class Activations:
    """Their buffer is used again once the forward pass has dropped them."""

    tensor: Tensor  # [the step's padded rows, width]
    max_rows: int  # in any step
    for_logits: bool = False  # these are the rows that `select_rows` kept
    # The launch that writes them, and how to make it write 8-bit codes as well.
    producer: tuple[Call, Callable[[Encoding], Call]] | None = None
    part_of: "Activations | None" = None


@dataclass(frozen=True)
class CudaRouting:
    """Each token's experts and their weights, both [tokens, top_k]."""

    ids: Activations
    weights: Activations


class Workspace:
    def __init__(self, device: Device, max_logits_requests: int) -> None:
        self._device = device
        self.result_words = max_logits_requests * int(RESULT_SIZE)
        self.inputs = device.zeros((0,), torch.int32)
        self.outputs = device.zeros((self.result_words,), torch.int32)  # then the probes' masses
        self.bands: dict[int, list[Band]] = {}  # the running step's flash attention, by layer group
        self._scratch: dict[Hashable, Tensor] = {}
        self._holders: dict[Hashable, list[weakref.ref[Activations]]] = defaultdict(list)

    def rows(self, count: int, max_rows: int, width: int, dtype: torch.dtype) -> Activations:
        holders = self._holders[max_rows, width, dtype]
        number = next((i for i, holder in enumerate(holders) if holder() is None), len(holders))
        rows = Activations(self.scratch(number, (max_rows, width), dtype)[:count], max_rows)
        holders[number : number + 1] = [weakref.ref(rows)]
        return rows

    def scratch(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A buffer whose contents last no longer than one operator."""
        key = name, tuple(shape), dtype
        if key not in self._scratch:
            self._scratch[key] = self._device.zeros(shape, dtype)
        return self._scratch[key]

    def holds(self, input_words: int, mass_words: int) -> bool:
        room = len(self.outputs) - self.result_words
        return input_words <= len(self.inputs) and mass_words <= room

    def grow(self, input_words: int, mass_words: int) -> None:
        """This moves `inputs` or `outputs`, so launches recorded before are of no more use."""
        self.inputs = self._grown(self.inputs, input_words)
        self.outputs = self._grown(self.outputs, self.result_words + mass_words)

    def wipe(self, keep_results: bool) -> None:
        outputs = self.outputs[self.result_words * keep_results :]
        self._device.enqueue(t.zero_ for t in (self.inputs, outputs, *self._scratch.values()))

    def _grown(self, old: Tensor, words: int) -> Tensor:
        if words <= len(old):
            return old
        new = self._device.zeros((max(words, len(old) * 5 // 4),), torch.int32)
        self._device.enqueue([partial(new[: len(old)].copy_, old), old.zero_])
        return new
