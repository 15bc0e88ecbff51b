"""What a backend adds when its steps run beside Python, or on a device with its own memory."""

import os
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from ringserve.backends.protocol import Batch, Link, Operators
from ringserve.config import CacheLayout
from ringserve.errors import StartupError
from ringserve.step import StepResult

MAX_IN_FLIGHT = 2  # steps that are launched and not yet collected

DISABLE_VARIABLE = "RINGSERVE_GPU_DISABLE"
_FAST_PATHS = "scaled_mm", "cuda_decode", "flash_prefill", "dependent_launch", "symmetric_memory"


def disabled_fast_paths() -> set[str]:
    """The GPU's optional kernels that the operator has ruled out. They are not even tried."""
    names = set(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split())
    if unknown := names.difference(_FAST_PATHS):
        raise StartupError(
            f"{DISABLE_VARIABLE} names {min(unknown)!r}; choose from {', '.join(_FAST_PATHS)}."
        )
    return names


class Launcher(Protocol):
    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        """Queue a step, and return the call that waits for it. Collect steps in order.

        The token id `~i` is a placeholder for the token that logits request i of the previous
        step samples. Cache edits join the same queue. The batch's token ids and sampling metadata
        are not read after `launch` returns.
        """


@runtime_checkable
class ThreadedBackend(Launcher, Protocol):
    def overlaps(self, bytes_per_token: int) -> bool:
        """Whether to `launch`, and not `run`, steps that read this much and have no links."""


@runtime_checkable
class DeviceBackend(Launcher, Protocol):
    def measure_pool(self, layout: CacheLayout, forward: Callable[[Operators], None]) -> int:
        """Run the largest steps, and return the bytes that they and the weights leave the pool.

        Call it between loading the weights and `allocate_cache`.
        """


@runtime_checkable
class SharesSampledTokens(Protocol):
    def share_sampled_tokens(self, broadcast: Link, vocabulary: range) -> None:
        """Resolve placeholder tokens on the device, on a rank that embeds only `vocabulary`.

        `broadcast` brings the sampled token ids from the rank that has them. Call this before
        `measure_pool` and `compile`.
        """
