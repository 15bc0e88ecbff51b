"""The plan: streams in rings, beside the same streams in a cache that grows."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ringserve.core.capacity import DEFAULT_POOL_SHARE, largest
from ringserve.errors import RequestError
from ringserve.frontend.recall.index import recall_bytes
from ringserve.frontend.recall.service import recall_memory
from ringserve.planner.costs import Prices, compare_costs, cost_assumptions
from ringserve.planner.node import GPU_WORKSPACE_BYTES, Node
from ringserve.planner.timing import Work
from ringserve.protocol.limits import DEFAULT_RECALL_TOKENS
from ringserve.scheduling.table import peak_blocks

MAX_STREAMS = 10_000_000
MAX_STREAM_LENGTH = 10**12


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Field names are the flags' names."""

    streams: int | None = None  # open at once; None fills one node
    stream_length: int = 51_250  # tokens that each has reached
    stream_rate: float = 5.0  # tokens that each generates in a second
    ingest_rate: float = 0.0  # tokens that each takes in in a second
    reply_tokens: int = 100  # in one reply


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How streams of one kind fit a node."""

    kv_bytes_per_stream: int
    max_streams: int  # that it can hold open
    decode_ms: float  # per token, for one stream alone
    streams_per_node: int  # that it can also keep up with
    limited_by: str  # "memory", "--max-streams", "recall's memory" or "speed"
    full_decode_ms: float | None  # per token, while all of those generate


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """The same streams, if each reply's prompt were cut to the window and computed again."""

    prefill_tokens_per_second: float  # of one stream
    streams_per_node: int
    nodes: int | None
    yearly_saving: float | None  # of rings against it; negative if they cost more


class Plan:
    def __init__(self, node: Node, demand: Demand, prices: Prices | None = None) -> None:
        self.node, self.demand, self.prices = node, demand, prices
        capacity, length = node.capacity, demand.stream_length
        self.shape = shape = node.ring()
        self.attended = shape.window + shape.sinks
        self.ring_blocks = shape.num_blocks(capacity.layout)
        self.recall_bytes = recall_bytes(capacity.config.recall)
        self.replies_per_second = demand.stream_rate / demand.reply_tokens
        self.recalled_tokens = min(DEFAULT_RECALL_TOKENS, shape.window // 2, capacity.config.recall)
        self.prefill_rate = demand.ingest_rate + self.replies_per_second * self.recalled_tokens
        self.ring = self._fit(
            self.ring_blocks,
            capacity.reservable_blocks,
            self.attended,
            self.prefill_rate,
            self._recall_limit(),
        )
        self.unbounded = self._fit(
            self.unbounded_blocks(length), capacity.num_blocks, length, demand.ingest_rate
        )
        if not self.ring.streams_per_node and (demand.streams or prices):
            raise RequestError(
                f"A node cannot serve even one stream at {demand.stream_rate:g} tokens a second "
                f"(the limit is {self.ring.limited_by}; a token takes {self.ring.decode_ms:,.0f} "
                "ms). Choose faster hardware, a smaller model, or a lower --stream-rate, "
                "--ingest-rate or --recall."
            )
        self.streams = demand.streams or max(1, self.ring.streams_per_node)
        self.nodes = self._nodes(self.ring) or 1
        self.unbounded_nodes = self._nodes(self.unbounded)
        self.streams_on_node = math.ceil(self.streams / self.nodes)
        self.costs = compare_costs(prices, self.nodes, self.unbounded_nodes) if prices else None
        self.truncation = self._truncation()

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
            "ingest_rate": self.demand.ingest_rate,
            "reply_tokens": self.demand.reply_tokens,
            "recall": self.node.capacity.config.recall,
            "recall_bytes_per_stream": self.recall_bytes,
            "recall_bytes_per_node": self.recall_bytes * self.streams_on_node,
            "truncation": self.truncation and asdict(self.truncation),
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
            f"Every stream has reached {self.demand.stream_length:,} tokens. In a second it "
            f"generates {self.demand.stream_rate:g}, in replies of {self.demand.reply_tokens:,}, "
            f"and takes in {self.demand.ingest_rate:g} (--ingest-rate), in full batches."
        )
        if self.recall_bytes:
            lines.append(
                f"Each reply is given {self.recalled_tokens:,} recalled tokens. Recall is in the "
                "host's memory, and the time to index and search it is not counted."
            )
        if self.truncation:
            lines.append(
                "Truncation cuts the history before every reply, so prefix caching cannot help. "
                "A program that cuts half of it at a time recomputes far less, and sees less."
            )
        context = self.node.capacity.trained_context
        if self.demand.stream_length > context:
            lines.append(
                f"The unbounded cache is sized as if the model could use it, though its trained "
                f"context ends at {context:,} tokens."
            )
        forgets = (
            "finds what it evicted only by its words"
            if self.recall_bytes
            else "forgets what it evicted"
        )
        lines.append(f"A ring {forgets}; an unbounded cache attends to all of it.")
        if self.prices and self.costs:
            lines += cost_assumptions(self.prices, self.costs)
        return lines

    def _fit(
        self,
        blocks: int,
        pool_blocks: int,
        context: int,
        prefill_rate: float,
        recall_limit: int = MAX_STREAMS,
    ) -> Fit:
        servers, config = self.node.servers, self.node.capacity.config
        limits = {
            "memory": pool_blocks // blocks,
            "--max-streams": config.max_streams,
            "recall's memory": recall_limit,
        }
        limit, held = min(limits.items(), key=lambda item: item[1])
        prefilling = prefill_rate * self._prefill_seconds(context)  # of each second, per stream

        def keeps_up(streams: int) -> bool:
            decoding = self.token_ms(streams * servers, context) * self.demand.stream_rate / 1000
            return streams * prefilling < 1 and streams * prefilling + decoding <= 1

        served = largest(keeps_up, held)
        full_ms = self.token_ms(served * servers, context) if served else None
        return Fit(
            kv_bytes_per_stream=blocks * self.node.capacity.layout.block_bytes,
            max_streams=held * servers,
            decode_ms=self.token_ms(1, context),
            streams_per_node=served * servers,
            limited_by="speed" if served < held else limit,
            full_decode_ms=full_ms and full_ms / (1 - served * prefilling),
        )

    def _prefill_seconds(self, context: int) -> float:
        """For one token of a full step."""
        batch = self.node.capacity.config.max_num_batched_tokens
        tokens = min(self.shape.slack, batch)
        work = Work(tokens, context + tokens // 2, samples=False, sequences=batch // tokens)
        return self.node.timing.step([work]) / (tokens * work.sequences)

    def _recall_limit(self) -> int:
        """The streams whose recall one server holds. A GPU preset's host is taken to be enough."""
        config = self.node.capacity.config
        if not self.recall_bytes or (self.node.hardware.is_gpu and not config.recall_memory_bytes):
            return MAX_STREAMS
        return recall_memory(config) // self.recall_bytes

    def _truncation(self) -> Truncation | None:
        """None for streams that never reply, or that still fit the window."""
        if not self.replies_per_second or self.demand.stream_length <= self.attended:
            return None
        servers, rate = self.node.servers, self.demand.stream_rate
        prefill_rate = self.replies_per_second * self.attended
        prefilling = prefill_rate * self._prefill_seconds(self.attended // 2)
        # A request holds memory only while it runs, so the pool bounds the batch, not the streams.
        most_running = max(1, self.node.capacity.num_blocks // self.unbounded_blocks(self.attended))

        def keeps_up(streams: int) -> bool:
            running = min(streams, most_running)
            decoding = self.token_ms(running * servers, self.attended) * rate / 1000 / running
            return streams * (prefilling + decoding) <= 1

        per_node = largest(keeps_up, MAX_STREAMS) * servers
        nodes = math.ceil(self.streams / per_node) if per_node else None
        costs = self.prices and compare_costs(self.prices, self.nodes, nodes)
        return Truncation(
            prefill_tokens_per_second=prefill_rate,
            streams_per_node=per_node,
            nodes=nodes,
            yearly_saving=costs.yearly_saving if costs else None,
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
