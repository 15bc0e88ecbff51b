"""The plan: streams in rings, beside the same streams in a cache that grows."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ringserve.core.capacity import DEFAULT_POOL_SHARE, largest
from ringserve.errors import RequestError
from ringserve.planner.costs import Prices, compare_costs, cost_assumptions
from ringserve.planner.node import GPU_WORKSPACE_BYTES, Node
from ringserve.planner.timing import Work
from ringserve.scheduling.table import peak_blocks

MAX_STREAMS = 10_000_000
MAX_STREAM_LENGTH = 10**12


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Field names are the flags' names."""

    streams: int | None = None  # open at once; None fills one node
    stream_length: int = 51_250  # tokens that each has reached
    stream_rate: float = 5.0  # tokens that each generates in a second


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How streams of one kind fit a node."""

    kv_bytes_per_stream: int
    max_streams: int  # that it can hold open
    decode_ms: float  # per token, for one stream alone
    streams_per_node: int  # that it can also keep up with
    limited_by: str  # "memory", "--max-streams" or "speed"
    full_decode_ms: float | None  # per token, while all of those generate


class Plan:
    def __init__(self, node: Node, demand: Demand, prices: Prices | None = None) -> None:
        self.node, self.demand, self.prices = node, demand, prices
        capacity, length = node.capacity, demand.stream_length
        self.shape = shape = node.ring()
        self.attended = shape.window + shape.sinks
        self.ring_blocks = shape.num_blocks(capacity.layout)
        self.ring = self._fit(self.ring_blocks, capacity.reservable_blocks, self.attended)
        self.unbounded = self._fit(self.unbounded_blocks(length), capacity.num_blocks, length)
        if not self.ring.streams_per_node and (demand.streams or prices):
            raise RequestError(
                f"A node cannot serve even one stream at {demand.stream_rate:g} tokens a second "
                f"(the limit is {self.ring.limited_by}; a token takes {self.ring.decode_ms:,.0f} "
                "ms). Choose faster hardware, a smaller model or a lower --stream-rate."
            )
        self.streams = demand.streams or max(1, self.ring.streams_per_node)
        self.nodes = self._nodes(self.ring) or 1
        self.unbounded_nodes = self._nodes(self.unbounded)
        self.streams_on_node = math.ceil(self.streams / self.nodes)
        self.costs = compare_costs(prices, self.nodes, self.unbounded_nodes) if prices else None

    def unbounded_blocks(self, length: int) -> int:
        capacity = self.node.capacity
        return peak_blocks(capacity.layout, length, capacity.config.max_num_batched_tokens)

    def token_ms(self, streams: int, context: int) -> float:
        """From one token of a stream to its next, while so many generate on one node."""
        config = self.node.capacity.config
        on_server = math.ceil(streams / self.node.servers)
        batch = min(on_server, config.max_num_seqs, config.max_num_batched_tokens)
        return 1000 * self.node.timing.step([Work(1, context, sequences=batch)]) * on_server / batch

    def out_of_memory_at(self, streams: int) -> int | None:
        """The length past which so many unbounded streams overflow a node; None if none does."""
        share = self.node.capacity.num_blocks // math.ceil(streams / self.node.servers)
        length = largest(lambda n: self.unbounded_blocks(n) <= share, MAX_STREAM_LENGTH)
        return None if length == MAX_STREAM_LENGTH else length

    @property
    def attended_saving(self) -> float:
        """Of the tokens that an unbounded cache keeps, the share that a ring has dropped."""
        windows, length = self.node.capacity.layout.group_windows, self.demand.stream_length
        seen = [min(window or length, length) for window in windows]
        return 1 - sum(min(tokens, self.attended) for tokens in seen) / sum(seen)

    @property
    def reserved_saving(self) -> float:
        """Negative for a stream that is shorter than its ring."""
        return 1 - self.ring.kv_bytes_per_stream / self.unbounded.kv_bytes_per_stream

    @property
    def prefill_tokens_per_second(self) -> float:
        """For one stream whose ring is full."""
        tokens = min(self.shape.slack, self.node.capacity.config.max_num_batched_tokens)
        work = Work(tokens, self.attended + tokens // 2, samples=False)
        return tokens / self.node.timing.step([work])

    def as_json(self) -> dict[str, Any]:
        return {
            **describe_node(self.node),
            "window": self.shape.window,
            "attention_sinks": self.shape.sinks,
            "pin_budget": self.shape.pin_budget,
            **asdict(self.ring),
            "prefill_tokens_per_second": self.prefill_tokens_per_second,
            "streams": self.streams,
            "stream_rate": self.demand.stream_rate,
            "nodes": self._nodes(self.ring),
            "unbounded": {
                **asdict(self.unbounded),
                "nodes": self.unbounded_nodes,
                "streams_on_node": self.streams_on_node,
                "out_of_memory_at": self.out_of_memory_at(self.streams_on_node),
                "alone_out_of_memory_at": self.out_of_memory_at(1),
            },
            "saving": {
                "stream_length": self.demand.stream_length,
                "attended": self.attended_saving,
                "reserved": self.reserved_saving,
            },
            "cost": self.costs and asdict(self.costs),
            "assumptions": self.assumptions(),
        }

    def assumptions(self) -> list[str]:
        lines = node_assumptions(self.node)
        lines.append(
            f"Every stream has reached {self.demand.stream_length:,} tokens and generates "
            f"{self.demand.stream_rate:g} a second. Time spent taking in text is not counted."
        )
        context = self.node.capacity.trained_context
        if self.demand.stream_length > context:
            lines.append(
                f"The unbounded cache is sized as if the model could use it, though its trained "
                f"context ends at {context:,} tokens."
            )
        lines.append("A ring does not remember what it evicted; an unbounded cache does.")
        if self.prices and self.costs:
            lines += cost_assumptions(self.prices, self.costs)
        return lines

    def _fit(self, blocks: int, pool_blocks: int, context: int) -> Fit:
        servers, config = self.node.servers, self.node.capacity.config
        held = min(pool_blocks // blocks, config.max_streams)
        rate = self.demand.stream_rate
        served = largest(lambda n: self.token_ms(n * servers, context) * rate <= 1000, held)
        limit = "memory" if held == pool_blocks // blocks else "--max-streams"
        return Fit(
            kv_bytes_per_stream=blocks * self.node.capacity.layout.block_bytes,
            max_streams=held * servers,
            decode_ms=self.token_ms(1, context),
            streams_per_node=served * servers,
            limited_by="speed" if served < held else limit,
            full_decode_ms=self.token_ms(served * servers, context) if served else None,
        )

    def _nodes(self, fit: Fit) -> int | None:
        return math.ceil(self.streams / fit.streams_per_node) if fit.streams_per_node else None


def describe_node(node: Node) -> dict[str, Any]:
    parameters = node.setup.weights().parameters
    return {
        "model": node.setup.config.model,
        "parameters": parameters.total,
        "active_parameters": parameters.total_active,
        "hardware": node.hardware.name,
        "estimate": node.hardware.is_gpu,
        "memory_bandwidth": node.hardware.bandwidth / 1e9,
        "devices_per_node": node.devices,
        "servers_per_node": node.servers,
        "tensor_parallel_size": node.tensor_size,
        "pipeline_parallel_size": node.pipeline_size,
        "weight_format": node.formats.weights,
        "kv_cache_dtype": node.formats.cache_dtype,
        "weight_bytes": node.setup.weights().total_bytes,
        "pool_bytes": node.pool_bytes,
        "max_model_len": node.capacity.max_model_len,
    }


def node_assumptions(node: Node) -> list[str]:
    share, hardware, capacity = node.timing.efficiency, node.hardware, node.capacity
    peaks = (
        f"{share.weight_reading:.0%} of {hardware.bandwidth / 1e9:,.0f} GB/s and "
        f"{share.weight_arithmetic:.0%} of peak arithmetic"
    )
    if hardware.is_gpu:
        speed = f"Estimates from datasheets, not measured on this GPU: kernels reach {peaks}."
        if node.tensor_size > 1:
            speed += f" An all-reduce on {hardware.interconnect} starts at "
            speed += f"{hardware.link_latency * 1e6:.0f} µs."
        pool = (
            f"{node.memory_share:.0%} of each GPU, less its weights and "
            f"{GPU_WORKSPACE_BYTES >> 30} GiB to work in"
        )
    else:
        source = "as given" if node.setup.memory_bandwidth else "as measured; other work lowers it"
        speed = f"The weights' kernels reach {peaks}, with the bandwidth {source}."
        pool = f"the server's default, as a rule {DEFAULT_POOL_SHARE:.0%} of the free memory"
    if node.setup.config.kv_cache_memory_bytes:
        pool = "--kv-cache-memory-bytes"
    if node.setup.weights().parameters.experts:
        speed += " Tokens choose their experts evenly and independently."
    return [
        speed,
        f"The pool is {pool}. Rings leave room in it for one request of "
        f"{capacity.max_model_len:,} tokens (--max-model-len).",
    ]
