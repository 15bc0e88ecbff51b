from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Buffer: TypeAlias = Any  # contiguous, with the element type that csrc/step.h gives it
_Group: TypeAlias = tuple[_Buffer, _Buffer, _Buffer, _Buffer, _Buffer, int]

def supported_kernel_sets() -> list[str]: ...
def read_bandwidth(kernel_set: str, num_bytes: int, threads: int, /) -> float: ...
def peak_operations(kernel_set: str, number_format: str, threads: int, /) -> float: ...
def quantize_int4(
    kernel_set: str, threads: int, source_format: str, arrays: tuple[_Buffer, ...], /
) -> None: ...
def wipe_stack() -> None: ...

class Executor:
    def __init__(
        self,
        kernel_set: str,
        number_format: str,
        threads: int,
        tokens: int,
        logits_requests: int,
        /,
    ) -> None: ...
    def add_vector(self, values: _Buffer, /) -> int: ...
    def add_matrix(
        self,
        number_format: str,
        outputs: int,
        inputs: int,
        gated: bool,
        bias: int,
        up_bias: int,
        scale_group: int,
        input_order: _Buffer,
        /,
    ) -> int: ...
    def fill_matrix(
        self,
        index: int,
        first_output: int,
        up: bool,
        source_format: str,
        source: _Buffer,
        scales: _Buffer,
        zero_points: _Buffer,
        /,
    ) -> None: ...
    def weight_bytes(self) -> int: ...
    def allocate_cache(
        self,
        number_format: str,
        blocks: int,
        block_size: int,
        groups: _Buffer,  # int32 [groups, layers and KV heads and head size]
        /,
    ) -> None: ...
    def set_plan(self, operations: _Buffer, /) -> None: ...
    def run(
        self,
        token_ids: _Buffer,
        groups: list[_Group],
        state: tuple[_Buffer, _Buffer],
        logits_requests: tuple[_Buffer, ...],
        results: tuple[_Buffer, ...],
        exchange: Callable[[int, int, memoryview | None, memoryview], None],
        /,
    ) -> None: ...
    def zero_blocks(self, blocks: Sequence[int], /) -> None: ...
    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int, /) -> None: ...
    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int], /) -> None: ...
    def read_blocks(self, blocks: Sequence[int], /) -> bytes: ...
    def write_blocks(self, blocks: Sequence[int], data: bytes, /) -> None: ...
    def wipe_scratch(self) -> None: ...
    def read_scratch(self, buffer: int | None, /) -> bytes: ...

class Pending:
    """Launches a step. Any call of the executor waits for the steps that were launched."""

    def __init__(
        self,
        executor: Executor,
        token_ids: _Buffer,
        groups: list[_Group],
        state: tuple[_Buffer, _Buffer],
        logits_requests: tuple[_Buffer, ...],
        results: tuple[_Buffer, ...],
        previous_ids: _Buffer,
        /,
    ) -> None: ...
    def finish(self) -> None: ...
