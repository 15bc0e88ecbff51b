"""The engine as its callers see it. Every method may be called from any thread."""

import time
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from ringserve.config import EngineConfig
from ringserve.core import messages
from ringserve.core.client import CoreProcess, CoreThread
from ringserve.errors import EngineError, RequestError
from ringserve.frontend.connection import CoreConnection, Handler
from ringserve.frontend.inputs import InputProcessor
from ringserve.frontend.output_queue import OutputQueue, UnreadBytes
from ringserve.frontend.outputs import Observer, OutputProcessor
from ringserve.frontend.quotas import Quota
from ringserve.frontend.recall.service import RecallService, check_recall_flags
from ringserve.frontend.rings import request_ring
from ringserve.frontend.scoped_cache import ScopedCache
from ringserve.request import Request, SamplingParams, check_count, limited_to, sampling_overrides
from ringserve.scheduling.prefixes import Scope
from ringserve.text import lark
from ringserve.text.replies import ReplyPlan, check_parsers

if TYPE_CHECKING:
    from ringserve.execution.runner import Runner


class Engine:
    """Without a `process`, the core runs on a thread of this one."""

    def __init__(
        self,
        config: EngineConfig,
        observer: Observer | None = None,
        process: CoreProcess | None = None,
    ) -> None:
        check_parsers(config.tool_call_parser, config.reasoning_parser)
        sampling_overrides(config)  # a wrong flag is refused before the model loads
        check_recall_flags(config)
        self.config = config
        self.observer = observer or Observer()
        self.client = client = process or CoreThread(config)
        self.core = CoreConnection(client)
        self.ready = ready = self.core.ready
        shared = client.core.tokenizer if isinstance(client, CoreThread) else None
        self._caches: list[ScopedCache[Any]] = []
        self.inputs = InputProcessor(config, ready, shared, self.new_cache())
        self.tokenizer = self.inputs.tokenizer
        self.vocab_size = ready.vocab_size
        self.capacity = capacity = ready.capacity
        self.layout = capacity.layout
        self.max_model_len = capacity.max_model_len
        self.default_window = capacity.default_window
        self.startup_lines = [f"Model: {config.model}, {ready.description}", *capacity.describe()]
        self.unread = UnreadBytes()
        queued, streams = config.max_num_queued_reqs, config.max_streams
        name = "requests (--max-num-queued-reqs)"
        self.choices = Quota(name, queued, 2 * queued, retry_after=1, reason="queue_full")
        self.streams = Quota("streams (--max-streams)", streams, streams, 5, reason="max_streams")
        self.recall = RecallService(config, self.tokenizer, self.vocab_size)

    @property
    def runner(self) -> "Runner":
        """For benchmarks, which keep the core in their own process."""
        assert isinstance(self.client, CoreThread)
        return self.client.core.runner

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good. One that is only stuck may recover."""
        return self.core.failure

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped, and while it is stuck in one step."""
        now = time.monotonic()
        silence = now - (self.core.silent_since or now)
        return self.failure is None and silence < self.config.step_timeout

    def stats(self) -> messages.EngineStats:
        return self.core.stats

    def new_queue(self) -> OutputQueue:
        return OutputQueue(self.core.send, self.unread)

    def submit(
        self, request: Request, plan: ReplyPlan | None = None, queue: OutputQueue | None = None
    ) -> OutputQueue:
        """Check a request and queue it. This waits while its grammar compiles."""
        if self.failure is not None:
            raise EngineError(self.failure)
        params, arrived_at = request.params, time.monotonic()
        if params.n > self.choices.limit:
            message = f"n is above --max-num-queued-reqs; use at most {self.choices.limit}."
            raise RequestError(message, param="n")
        check_count("priority", request.priority, -(1 << 63), (1 << 63) - 1)
        if request.priority and self.config.scheduling_policy != "priority":
            raise RequestError(
                "priority needs a server with --scheduling-policy priority. Leave it out.",
                param="priority",
                code="unsupported",
            )
        prompt = self.inputs.token_array(request.prompt_token_ids, "prompt")
        ring = request_ring(request, len(prompt), self.capacity, self.stats().stream_blocks)
        if params.max_tokens is None:
            params = limited_to(params, ring.window if ring else self.max_model_len - len(prompt))
        queue, ids = queue or self.new_queue(), self.core.new_ids(params.n)
        handlers: dict[int, Handler] = {}
        new_reply = partial(
            OutputProcessor, self.observer, params, plan, arrived_at, choice_lengths=[]
        )
        for index, id in enumerate(ids):
            reply = new_reply(request=queue.num_requests, index=index, prompt_tokens=len(prompt))
            reply.start(self.tokenizer, prompt)
            handlers[id] = partial(self._deliver, request.owner, reply, queue)
        self.choices.take(request.owner, params.n)
        try:
            params = self.prepare(ids.start, params)
        except BaseException:
            self.choices.give_back(request.owner, params.n)
            raise
        queue.expect(ids)
        scope = Scope(request.owner, request.cache_salt, request.user, request.connection)
        caches = self.inputs.caches(scope)
        command = messages.AddRequest(
            ids.start, prompt.tobytes(), params, ring, scope, caches, request.priority
        )
        self.core.send(command, handlers)
        return queue

    def prepare(self, id: int, params: SamplingParams) -> SamplingParams:
        """The parameters for the core, which has compiled their grammar when this returns."""
        checked = self.inputs.for_core(params)
        if params.structured_outputs is not None:
            source = lark.grammar_source(params.structured_outputs)
            self.core.call(messages.CompileGrammar(id, source)).result()
        return checked

    def new_cache(self) -> ScopedCache[Any]:
        """A cache of the front end's, which expires and is erased as prefixes are."""
        self._caches.append(ScopedCache(self.config.prefix_cache_ttl))
        return self._caches[-1]

    def expire_caches(self) -> None:
        for cache in self._caches:
            cache.expire()

    def erase_prefixes(
        self, owner: str, user: str | None = None, connection: str | None = None
    ) -> "Future[None]":
        """Zero all that is kept of an owner's requests. A running one's goes when it ends."""
        for cache in self._caches:
            cache.erase(lambda scope: scope.belongs_to(owner, user, connection))
        id = self.core.new_ids().start
        return self.core.call(messages.ErasePrefixes(id, owner, user, connection))

    def wipe(self) -> "Future[None]":
        """Zero what ended work has left, now, even while other work goes on."""
        return self.core.call(messages.Wipe(self.core.new_ids().start))

    def close(self) -> None:
        """End all work with an error, zero the cache and stop the core."""
        stuck = self.failure is None and not self.healthy
        self.core.close(1 if stuck else self.config.step_timeout)

    def _deliver(
        self,
        owner: str,
        reply: OutputProcessor,
        queue: OutputQueue,
        output: messages.Output,
        now: float,
    ) -> None:
        if isinstance(output, messages.Sampled):
            delta = reply.process(output, now)
            if delta.finish_reason is not None:
                self.choices.give_back(owner)
            queue.put(output.id, delta)
        elif isinstance(output, messages.Failed):
            self.choices.give_back(owner)
            queue.fail(output.error())
