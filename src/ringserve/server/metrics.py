"""Prometheus metrics, with vLLM's names, types, labels and buckets."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ringserve.core.client import CoreProcess
from ringserve.core.speculation import parse_speculation
from ringserve.frontend.engine import Engine
from ringserve.frontend.outputs import Observer, OutputProcessor
from ringserve.request import FinishReason
from ringserve.server.histogram import Histogram

# fmt: off
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_NEXT_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
# vLLM's stop at the model's length, which does not bound a request with a window.
_TOKEN_BUCKETS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_REFUSALS = (
    *("queue_full", "max_streams", "kv_cache", "recall", "key_limit", "connections", "input_bytes"),
    *("draining", "audit_unavailable", "engine_failed", "other"),
)
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _FIRST_TOKEN_BUCKETS),
    "inter_token_latency_seconds": ("From one token to the next.", _NEXT_TOKEN_BUCKETS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _REQUEST_BUCKETS),
    "request_queue_time_seconds": ("From arrival to the first step.", _REQUEST_BUCKETS),
    "request_prompt_tokens": ("Tokens in a request's prompt.", _TOKEN_BUCKETS),
    "request_generation_tokens": ("Tokens in a request's output.", _TOKEN_BUCKETS),
    "request_prefill_time_seconds": ("From the first step to the first token.", _REQUEST_BUCKETS),
    "request_decode_time_seconds": ("From the first token to the last.", _REQUEST_BUCKETS),
    "request_time_per_output_token_seconds": ("A reply's mean.", _NEXT_TOKEN_BUCKETS),
    "request_max_num_generation_tokens": ("Tokens in a request's longest choice.", _TOKEN_BUCKETS),
}
_FINISH_LABELS = {"stop": "stop", "length": "length", "cancelled": "abort"}


class Metrics(Observer):
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._observe: dict[str, Callable[[float], None]] = {}
        for name, (summary, buckets) in _HISTOGRAMS.items():
            histogram = Histogram(f"vllm:{name}", summary, self._labels, buckets)
            self._registry.register(histogram)
            self._observe[name] = histogram.observe
        summary = "Requests, streams and connections that were turned away."
        self._refused = self.counters("ringserve:refused", summary, "reason", _REFUSALS)
        summary, reasons = "Choices, generates and asks that ended.", _FINISH_LABELS.values()
        self._finished = self.counters("vllm:request_success", summary, "finished_reason", reasons)
        name, summary = "ringserve:streams_moved", "Streams that came from a peer or went to one."
        self.streams_moved = self.counters(name, summary, "direction", ("in", "out"))

    def counters(
        self, name: str, summary: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        """One for each of the label's values, so that each is scraped before it first counts."""
        family = Counter(name, summary, [*self._labels, label], registry=self._registry)
        return {value: family.labels(*self._labels.values(), value) for value in values}

    def watch(self, engine: Engine) -> None:
        """Add the engine's own gauges and counters, which are read at each scrape."""
        self._registry.register(_EngineCollector(engine, self._labels))

    def watch_audit_log(self, is_failing: Callable[[], bool]) -> None:
        summary = "1 while the audit log cannot be written, and so work is refused."
        self._gauge("audit_log_failing", summary, is_failing)

    def watch_streams(self, queued_tokens: Callable[[], int]) -> None:
        self._gauge(
            "stream_queued_tokens", "Appended tokens that wait for the model.", queued_tokens
        )

    def count_refusal(self, reason: str) -> None:
        self._refused.get(reason, self._refused["other"]).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def first_token(self, seconds: float) -> None:
        self._observe["time_to_first_token_seconds"](seconds)

    def next_token(self, seconds: float) -> None:
        self._observe["inter_token_latency_seconds"](seconds)

    def finished(self, reply: OutputProcessor, reason: FinishReason, now: float) -> None:
        observe = self._observe
        self._finished[_FINISH_LABELS[reason]].inc()
        observe["e2e_request_latency_seconds"](now - reply.arrived_at)
        queue_time = max(0.0, (reply.scheduled_at or now) - reply.arrived_at)
        observe["request_queue_time_seconds"](queue_time)
        observe["request_prompt_tokens"](reply.prompt_tokens)
        observe["request_generation_tokens"](reply.completion_tokens)
        if reply.first_token_at is not None and reply.scheduled_at is not None:
            decode_time = reply.last_token_at - reply.first_token_at
            observe["request_prefill_time_seconds"](reply.first_token_at - reply.scheduled_at)
            observe["request_decode_time_seconds"](decode_time)
            gaps = max(1, reply.completion_tokens - 1)
            observe["request_time_per_output_token_seconds"](decode_time / gaps)
        if len(reply.choice_lengths) == reply.params.n:
            observe["request_max_num_generation_tokens"](max(reply.choice_lengths))

    def _gauge(self, name: str, summary: str, read: Callable[[], float]) -> None:
        gauge = Gauge(f"ringserve:{name}", summary, list(self._labels), registry=self._registry)
        gauge.labels(**self._labels).set_function(read)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._streams_capacity = engine.capacity.max_default_streams
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        yield from self._process_metrics()
        stats, total_blocks = self._engine.stats(), self._engine.capacity.num_blocks
        usage = stats.used_blocks / total_blocks
        waste = stats.wasted_slots / max(stats.ordinary_slots, 1)
        gauges = [
            ("vllm:num_requests_running", "Requests in the running batch.", stats.running),
            ("vllm:num_requests_waiting", "Requests that wait for room.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of the pool in use, 0 to 1.", usage),
            ("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", usage),
            ("ringserve:streams_open", "Streams, attached or not.", self._engine.streams.taken),
            ("ringserve:streams_capacity", "Default streams that fit.", self._streams_capacity),
            ("ringserve:kv_slots", "Slots that ordinary requests hold.", stats.ordinary_slots),
            ("ringserve:kv_waste_ratio", "Share of kv_slots that hold no token.", waste),
        ]
        counters = [
            ("vllm:prompt_tokens", "Tokens taken in.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens),
            ("vllm:num_preemptions", "Requests set back to be recomputed.", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            ("vllm:prefix_cache_hits", "Tokens found.", stats.prefix_cache_hits),
            ("vllm:spec_decode_num_drafts", "Drafts verified.", sum(stats.drafted_at[:1])),
            ("vllm:spec_decode_num_draft_tokens", "Tokens guessed.", stats.drafted_tokens),
            ("vllm:spec_decode_num_verified_tokens", "Guesses verified.", stats.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Guesses kept.", stats.drafted_tokens_kept),
            ("ringserve:evicted_tokens", "Tokens that left a window.", stats.evicted_tokens),
            ("ringserve:blocks_zeroed", "Blocks zeroed after use.", stats.blocks_zeroed),
        ]
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, summary, value in rows:
                family = kind(name, summary, labels=list(self._labels))
                family.add_metric(list(self._labels.values()), value)
                yield family

        config = self._engine.config
        if speculation := parse_speculation(config.speculative_config):
            for verb, counts in (("verified", stats.drafted_at), ("accepted", stats.kept_at)):
                family = CounterMetricFamily(
                    f"vllm:spec_decode_num_{verb}_tokens_per_pos",
                    f"Guesses {verb}, by their position in the draft.",
                    labels=[*self._labels, "position"],
                )
                for position in range(speculation.num_speculative_tokens):
                    count = counts[position] if position < len(counts) else 0
                    family.add_metric([*self._labels.values(), str(position)], count)
                yield family
        cache = {
            "engine": self._labels["engine"],
            "block_size": str(config.block_size),
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "kv_cache_memory_bytes": str(total_blocks * self._engine.layout.block_bytes),
            # Routers multiply this by block_size for the capacity in tokens, so a token's blocks
            # in all layer groups count as one.
            "num_gpu_blocks": str(total_blocks // len(self._engine.layout.group_windows)),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The cache's shape.", labels=list(cache))
        info.add_metric(list(cache.values()), 1)
        yield info

    def _process_metrics(self) -> Iterator[Metric]:
        """Memory and processor time are those of the front end and the core together."""
        core, of_core = self._engine.client, {}
        if isinstance(core, CoreProcess):
            families = ProcessCollector(pid=lambda: core.pid, registry=None).collect()
            of_core = {family.name: family.samples[0].value for family in families}
        for family in ProcessCollector(registry=None).collect():
            if family.name.endswith(("memory_bytes", "cpu_seconds")):
                (sample,) = family.samples
                family.samples = [sample._replace(value=sample.value + of_core.get(family.name, 0))]
            yield family
