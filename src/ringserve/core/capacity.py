"""The size of the pool, the longest ordinary request, and the rings that fit beside it."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from ringserve.config import CacheLayout, EngineConfig
from ringserve.errors import RequestError, StartupError
from ringserve.scheduling.ring import RingShape
from ringserve.scheduling.state import STREAM_SNAPSHOTS
from ringserve.scheduling.table import peak_blocks

DEFAULT_WINDOW = 4096
DEFAULT_PIN_BUDGET = 256
DEFAULT_POOL_SHARE = 0.2  # of the memory that the weights leave
DEFAULT_POOL_MAX_TOKENS = 1 << 21
SMALL_WINDOW = 64  # a default is not shrunk below this if anything else can give way
WIDE_MODEL_WINDOW = 1024


def largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest n in `1..most` that fits, or 0."""
    return bisect_right(range(1, most + 1), False, key=lambda n: not fits(n))


@dataclass(frozen=True, kw_only=True)
class Capacity:
    config: EngineConfig
    layout: CacheLayout
    trained_context: int
    rank_block_bytes: int | None = None  # with several ranks, the most that one holds of a block
    num_blocks: int = 0
    max_model_len: int = 0

    def planned(self, free_bytes: int, on_gpu: bool = False) -> "Capacity":
        """Work out `num_blocks` and `max_model_len`, given the memory that the weights leave.

        On a GPU that is what --gpu-memory-utilization allows, and the pool takes all of it.
        """
        config = self.config
        wanted = config.max_model_len or self.trained_context
        if wanted > self.trained_context:
            raise StartupError(
                f"--max-model-len {wanted} is more than the model's trained context of "
                f"{self.trained_context}. Lower it; requests with a window are not bound by it."
            )
        pool = config.kv_cache_memory_bytes  # of each rank, as in vLLM
        unit = self.rank_block_bytes or self.layout.block_bytes
        free_blocks = max(0, free_bytes) // self.layout.block_bytes
        if pool is None:
            blocks = free_blocks if on_gpu else self._default_blocks(wanted, free_blocks)
        elif (blocks := pool // unit) > free_blocks:
            raise StartupError(
                f"--kv-cache-memory-bytes {pool} is more than the {free_blocks * unit} bytes that "
                "this process may use beside the weights. Lower it."
            )
        length = largest(lambda n: self._sequence_blocks(n) <= blocks, wanted)
        if length < (config.max_model_len or 2):
            needed = self._sequence_blocks(wanted) * unit
            remedy = f"Raise --kv-cache-memory-bytes to {needed}"
            if on_gpu and pool is None:
                remedy = f"It needs {needed} bytes. Raise --gpu-memory-utilization, use more GPUs"
            raise StartupError(
                f"The KV cache holds {length} tokens, less than one sequence of {wanted}. {remedy} "
                f"or lower --max-model-len{f' to {length}' if length > 1 else ''}."
            )
        small_ring = self._default_shape(SMALL_WINDOW).num_blocks(self.layout)
        if not config.max_model_len and self._sequence_blocks(length) + small_ring > blocks:
            length = largest(lambda n: self._sequence_blocks(n) <= blocks // 2, length) or length
        return replace(self, num_blocks=blocks, max_model_len=length)

    @property
    def reservable_blocks(self) -> int:
        return self.num_blocks - self._sequence_blocks(self.max_model_len)

    @property
    def max_ask_len(self) -> int:
        """An ask keeps all its tokens in every layer group, in the room that rings leave."""
        layout = self.layout
        blocks = self._sequence_blocks(self.max_model_len) - layout.state_blocks
        return min(self.max_model_len, blocks // len(layout.group_windows) * layout.block_size)

    @property
    def default_window(self) -> int:
        """The window of a stream with no other option set; 0 if none fits."""
        return self.largest_window(self._default_shape(self.config.window or DEFAULT_WINDOW))

    @property
    def max_default_streams(self) -> int:
        if not (window := self.default_window):
            return 0
        blocks = self._default_shape(window).num_blocks(self.layout)
        return min(self.config.max_streams, self.reservable_blocks // blocks)

    def largest_window(self, shape: RingShape) -> int:
        """The largest window up to the shape's own that fits the model and the pool, or 0."""
        reach = self.trained_context
        own = self.layout.group_windows[0]
        if own is not None and own >= WIDE_MODEL_WINDOW:
            reach = min(reach, own)  # no layer would see sinks and pins beyond its own window
        return largest(
            lambda n: self._fits_pool(replace(shape, window=n)),
            min(shape.window, reach - shape.kept_tokens),
        )

    def largest_pin_budget(self, shape: RingShape) -> int:
        """As much of the default budget as fits beside the shape."""
        room = self.trained_context - shape.window - shape.kept_tokens
        return largest(
            lambda n: self._fits_pool(replace(shape, pin_budget=n)),
            min(self.default_pin_budget, room),
        )

    def shrink(self, shape: RingShape) -> RingShape:
        return self.check(replace(shape, window=max(1, self.largest_window(shape))))

    def check(self, shape: RingShape) -> RingShape:
        """Refuse a ring that this model or this pool could never hold."""
        if shape.window + shape.kept_tokens > self.trained_context:
            raise RequestError(
                f"A window of {shape.window} and {shape.kept_tokens} tokens of sinks, system "
                f"prompt, pins and archive exceed the model's trained context of "
                f"{self.trained_context}. Make one of them smaller.",
                param="window",
            )
        if (blocks := shape.num_blocks(self.layout)) > self.reservable_blocks:
            size = self.layout.block_bytes
            raise RequestError(
                f"A window of {shape.window} needs {blocks * size} bytes of KV cache, and rings "
                f"may have {self.reservable_blocks * size}. Ask for less, raise "
                "--kv-cache-memory-bytes or lower --max-model-len.",
                param="window",
            )
        return shape

    def describe(self) -> list[str]:
        layout = self.layout
        tokens = self.num_blocks // len(layout.group_windows) * layout.block_size
        lines = [
            f"KV cache: {self.num_blocks * layout.block_bytes / 2**20:,.0f} MiB of {layout.dtype}, "
            f"{tokens:,} tokens; requests of up to {self.max_model_len:,} tokens"
        ]
        if window := self.default_window:
            blocks = self._default_shape(window).num_blocks(layout)
            count = self.max_default_streams
            lines.append(
                f"Streams: {count:,} fit with {self.config.attention_sinks} sinks and a window of "
                f"{window:,}, at {blocks * layout.block_bytes / 2**20:,.1f} MiB each"
            )
        else:
            lines.append(
                "Streams: none fit; raise --kv-cache-memory-bytes or lower --max-model-len"
            )
        if layout.state is not None:
            size = layout.state_blocks * layout.block_bytes / 2**20
            lines.append(
                f"Recurrent state: {size:,.1f} MiB of that cache for each request, and "
                f"{1 + STREAM_SNAPSHOTS} times that in each stream. A request's choices each "
                "compute the prompt, and a cached prefix is reused only up to a saved state"
            )
        return lines

    @property
    def default_pin_budget(self) -> int:
        """Less for a model whose whole context is not much larger."""
        return min(DEFAULT_PIN_BUDGET, self.trained_context // 4)

    def _fits_pool(self, shape: RingShape) -> bool:
        return shape.num_blocks(self.layout) <= self.reservable_blocks

    def _default_shape(self, window: int) -> RingShape:
        sinks = self.config.attention_sinks
        shape = RingShape(window=window, sinks=sinks, pin_budget=self.default_pin_budget)
        return shape.for_stream(self.layout)

    def _sequence_blocks(self, tokens: int) -> int:
        """With room for a cached recurrent state, which a sequence holds until it has its own."""
        peak = peak_blocks(self.layout, tokens, self.config.max_num_batched_tokens)
        return peak + self.layout.state_blocks

    def _default_blocks(self, max_model_len: int, free: int) -> int:
        """A modest share, or up to half if one request and one stream need that."""
        layout = self.layout
        ring = self._default_shape(self.config.window or DEFAULT_WINDOW).num_blocks(layout)
        useful = self._sequence_blocks(max_model_len) + ring
        most = DEFAULT_POOL_MAX_TOKENS // layout.block_size * len(layout.group_windows)
        return max(min(int(free * DEFAULT_POOL_SHARE), most), min(useful, free // 2))
