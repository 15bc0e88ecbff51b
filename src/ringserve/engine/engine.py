"""The engine as its callers see it. Every method may be called from any thread."""

import random
import threading
import time
from concurrent.futures import Future

from ringserve.commands import Listener, StreamOptions
from ringserve.config import BLOCK_SIZES, EngineConfig
from ringserve.engine.capacity import Capacity
from ringserve.engine.choices import RunningRequest
from ringserve.engine.drafts import Speculation
from ringserve.engine.generation import Generation
from ringserve.engine.loop import Loop
from ringserve.engine.services import Services
from ringserve.engine.streams.stream import Stream
from ringserve.errors import OverloadedError, RequestError, StartupError
from ringserve.execution.runner import Runner
from ringserve.models.checkpoint import resolve_model
from ringserve.request import EngineStats, Observer, Request, check_count
from ringserve.scheduling.pacing import Pacer
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import PrefixCache
from ringserve.scheduling.ring import RingShape
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED
from ringserve.text.grammar import GrammarCompiler
from ringserve.text.replies import check_parsers
from ringserve.text.tokenizer import Tokenizer


class Engine:
    def __init__(self, config: EngineConfig, observer: Observer | None = None) -> None:
        check_config(config)
        check_parsers(config.tool_call_parser, config.reasoning_parser)
        self.config = config
        self.runner = Runner(config)
        try:
            self._start(observer or Observer())
        except BaseException:
            self.runner.close()
            raise

    def _start(self, observer: Observer) -> None:
        config, runner = self.config, self.runner
        model = runner.model_config
        folder = runner.folder
        if config.tokenizer is not None:
            folder = resolve_model(config.tokenizer, weights=False, progress=False)
        self.tokenizer = Tokenizer.load(folder, config.chat_template)
        self.layout = runner.layout
        self.vocab_size = model.vocab_size
        self.sampling_defaults = runner.sampling_defaults
        self.capacity = capacity = Capacity(
            config=config,
            layout=runner.layout,
            rank_block_bytes=runner.rank_block_bytes,
            trained_context=model.max_positions,
            rope_varies_with_length=model.rope_varies_with_length,
        ).planned(runner.pool_bytes(), on_gpu=runner.on_gpu)
        _check_windows(capacity)
        self.max_model_len = capacity.max_model_len
        self.default_window = capacity.default_window
        self.startup_lines = [f"Model: {config.model}, {runner.description}", *capacity.describe()]

        runner.allocate(capacity.num_blocks)
        prefixes = PrefixCache(config.prefix_cache_ttl) if config.enable_prefix_caching else None
        limits = Limits(
            max_sequences=config.max_num_seqs,
            max_tokens=config.max_num_batched_tokens,
            max_logits_requests=runner.max_logits_requests,
            reservable_blocks=capacity.reservable_blocks,
            long_rope_after=model.long_rope_threshold or UNBOUNDED,
            stages=runner.depth,
        )
        self._scheduler = Scheduler(BlockPool(capacity.num_blocks, prefixes), limits)
        pacer = None
        if config.target_token_time_ms is not None:
            pacer = Pacer(self._scheduler.budget, config.target_token_time_ms / 1000)
        self._loop = Loop(self._scheduler, runner, pacer)
        runner.on_failure = self._loop.fail
        if runner.failure is not None:
            self._loop.fail(runner.failure)
        stops = {*runner.stop_token_ids, self.tokenizer.eos_token_id}
        stop_token_ids = frozenset(t for t in stops if t is not None and t < model.vocab_size)
        self._services = Services(
            loop=self._loop,
            capacity=capacity,
            tokenizer=self.tokenizer,
            grammars=GrammarCompiler(self.tokenizer, model.vocab_size, stop_token_ids),
            observer=observer,
            vocab_size=model.vocab_size,
            stop_token_ids=stop_token_ids,
            seeds=None if config.seed is None else random.Random(config.seed),
            speculation=_speculation(config),
        )
        self._choices = _Quota(config.max_num_queued_reqs)
        self._streams = _Quota(config.max_streams)

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped, and while it is stuck in one step."""
        now = time.monotonic()
        busy = now - (self._loop.busy_since or now)
        return self._loop.stopped is None and busy < self.config.step_timeout

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good. One that is only stuck may recover."""
        return None if self._loop.stopped is None else str(self._loop.stopped)

    def check_room(self) -> None:
        """Refuse at once while `submit` would, before a request is read and tokenised."""
        if self._choices.taken >= self._choices.limit:
            raise self._full()

    def submit(self, request: Request) -> Generation:
        """Check a request and queue it. This may compile a grammar."""
        count, limit = request.params.n, self._choices.limit
        if count > limit:
            raise RequestError(f"n is above --max-num-queued-reqs; use at most {limit}.", param="n")
        if not self._choices.take(count):
            raise self._full()
        try:
            running = RunningRequest(request, self._services, self._choices.give_back)
        except BaseException:
            self._choices.give_back(count)
            raise
        started = self._loop.call(running.start)
        if started.done():
            started.result()  # raises if the engine has stopped
        return running.generation

    def open_stream(self, options: StreamOptions, listener: Listener) -> Stream:
        """Reserve a stream's memory. This waits for the step under way."""
        if not self._streams.take(1):
            raise OverloadedError(
                f"The server has its limit of {self._streams.limit} streams (--max-streams). "
                "Close one, or retry later.",
                retry_after=5,
            )
        try:
            return Stream(options, self._services, listener, self._streams.give_back)
        except BaseException:
            self._streams.give_back()
            raise

    def erase_prefixes(self, owner: str, user: str | None = None) -> "Future[None]":
        """Zero an owner's cached prefixes. A running request's blocks are zeroed when it ends."""

        def erase() -> None:
            pool = self._scheduler.pool
            if pool.prefixes is not None:
                for sequence in self._loop.tasks:
                    if sequence.scope is not None and sequence.scope.belongs_to(owner, user):
                        sequence.scope = None
                pool.free(pool.prefixes.erase(owner, user))
            self._loop.zero_now()

        return self._loop.call(erase)

    def wipe(self) -> "Future[None]":
        """Zero what ended work has left, now, even while other work goes on."""
        return self._loop.call(self._loop.zero_now)

    def stats(self) -> EngineStats:
        scheduler, pool, counters = self._scheduler, self._scheduler.pool, self._loop.counters
        running = list(scheduler.running)
        tables = [s.memory for s in running if isinstance(s.memory, BlockTable)]
        used = pool.num_blocks - pool.available
        return EngineStats(
            running=len(running),
            waiting=len(scheduler.waiting),
            streams_open=self._streams.taken,
            total_blocks=pool.num_blocks,
            used_blocks=used,
            ordinary_slots=max(0, used - scheduler.reserved_blocks) * self.layout.block_size,
            wasted_slots=sum(table.empty_slots for table in tables),
            prompt_tokens=counters.prompt_tokens,
            generation_tokens=counters.generation_tokens,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            evicted_tokens=counters.evicted_tokens,
            blocks_zeroed=pool.blocks_zeroed,
            drafted_tokens=scheduler.drafted_tokens,
            drafted_tokens_kept=scheduler.drafted_tokens_kept,
        )

    def close(self) -> None:
        """End all work with an error, zero the cache and stop the thread."""
        self._loop.stop(self.config.step_timeout if self.healthy else 1)

    def _full(self) -> OverloadedError:
        return OverloadedError(
            f"The server has its limit of {self._choices.limit} requests (--max-num-queued-reqs). "
            "Retry shortly."
        )


class _Quota:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self._lock = threading.Lock()

    def take(self, count: int) -> bool:
        with self._lock:
            if self.taken + count > self.limit:
                return False
            self.taken += count
            return True

    def give_back(self, count: int = 1) -> None:
        with self._lock:
            self.taken -= count


def check_config(config: EngineConfig) -> None:
    lowest = {
        **{"max_num_seqs": 1, "max_num_batched_tokens": 1, "max_num_queued_reqs": 1},
        **{"kv_cache_memory_bytes": 1, "max_model_len": 2, "threads": 1, "window": 1},
        **{"attention_sinks": 0, "max_streams": 0},
    }
    try:
        for name, low in lowest.items():
            check_count("--" + name.replace("_", "-"), getattr(config, name), low)
    except RequestError as error:
        raise StartupError(str(error)) from None
    _speculation(config)
    for name in ("target_token_time_ms", "step_timeout"):
        if (value := getattr(config, name)) is not None and not value > 0:
            raise StartupError(f"--{name.replace('_', '-')} must be above 0.")
    if config.block_size not in BLOCK_SIZES:
        raise StartupError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}.")


def _speculation(config: EngineConfig) -> Speculation | None:
    wanted = config.speculative_config
    return None if wanted is None else Speculation.parse(wanted)


def _check_windows(capacity: Capacity) -> None:
    """Refuse flags that promise a window which no request could have."""
    config = capacity.config
    try:
        if config.window is not None:
            flag = "--window"
            capacity.check(RingShape(window=config.window, sinks=config.attention_sinks))
        if config.roll_context:
            flag = "--roll-context"
            capacity.check(RingShape(window=1, sinks=config.attention_sinks))
    except RequestError as error:
        raise StartupError(f"{flag} cannot be served. {error}") from None
