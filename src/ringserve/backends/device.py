"""What a backend adds when its steps run beside Python, or on a device with its own memory."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from ringserve.backends.protocol import Batch, Link, Operators
from ringserve.config import CacheLayout
from ringserve.step import StepResult

MAX_IN_FLIGHT = 2  # steps that are launched and not yet collected


class Launcher(Protocol):
    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        """Queue a step, and return the call that waits for it. Collect steps in order.

        The token id `~i` is a placeholder for the token that logits request i of the previous
        step samples. Cache edits join the same queue. The batch's token ids and sampling metadata
        are not read after `launch` returns.
        """


@runtime_checkable
class ThreadedBackend(Launcher, Protocol):
    @property
    def overlaps(self) -> bool:
        """Whether to `launch` the loaded model's steps, and not `run` them. They have no links."""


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
