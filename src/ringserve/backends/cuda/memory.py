"""How much of the GPU the pool may take."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ringserve.backends.cuda.gpu import MemorySnapshot
from ringserve.errors import StartupError

# For what comes after the profiling pass: cuBLAS's workspaces for the engine's thread and for the
# final graphs, library code that is loaded on first use, and the lists of cache edits.
_MAX_RESERVED = 384 << 20


def pool_bytes(memory: MemorySnapshot, utilization: float) -> int:
    """The share is this process's own, as in vLLM, so two servers can each take 0.45."""
    allowed = min(int(memory.total * utilization) - memory.taken, memory.free)
    return allowed - memory.transient - min(_MAX_RESERVED, memory.total // 32)


@contextmanager
def explaining_out_of_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"The GPU has too little free memory for {what}. {remedy}.") from None
