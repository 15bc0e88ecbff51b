"""The core's state of one choice of a request, or of an ask."""

from array import array
from collections.abc import Callable

from ringserve.config import CacheLayout
from ringserve.core.batch import Outbox
from ringserve.core.messages import AddRequest, Failed, Sampled
from ringserve.core.sampling import Sampler, SamplerFactory
from ringserve.errors import RingserveError
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED, ScoredToken


class RequestState:
    """`ended` is called with the id once the sequence's blocks are released."""

    def __init__(
        self,
        id: int,
        sequence: Sequence,
        sampler: Sampler,
        scheduler: Scheduler,
        outbox: Outbox,
        ended: Callable[[int], object],
    ) -> None:
        self.id = id
        self.sequence = sequence
        self.sampler = sampler
        self.num_prompt_logprobs = sampler.params.prompt_logprobs or 0
        self.uncounted_prompt = 0  # tokens that the metrics have yet to count
        self._scheduler = scheduler
        self._outbox = outbox
        self._ended = ended
        self._ring = sequence.memory if isinstance(sequence.memory, Ring) else None
        self._evicted = 0
        sequence.task = self

    def start(self) -> None:
        """With `max_tokens` 0, only a prompt that is to be scored has to be run."""
        sequence = self.sequence
        self._scheduler.add(sequence)
        if not sequence.samples and (sequence.scored_from > 0 or not sequence.remaining):
            self._outbox.prompt_tokens += self.uncounted_prompt
            self._send(Sampled(self.id), last=True)

    def update(self, scores: list[ScoredToken] | None, token: ScoredToken | None) -> None:
        sequence, sampler, outbox = self.sequence, self.sampler, self._outbox
        if sampler.scheduled_at is None:
            sampler.scheduled_at = outbox.step_began
        if self.uncounted_prompt:
            left = min(self.uncounted_prompt, 0 if token else sequence.remaining)
            outbox.prompt_tokens += self.uncounted_prompt - left
            self.uncounted_prompt = left
        if token is not None:
            sequence.append(token.token_id)
            sequence.scored_from = UNBOUNDED
            output = sampler.accept(self.id, token)
            output.prompt_scores = scores
            outbox.generation_tokens += not (output.is_stop_token and sequence.in_stream)
            self._send(output, last=sampler.finish_reason is not None)
        elif scores or not sequence.remaining:
            self._send(Sampled(self.id, prompt_scores=scores), last=not sequence.remaining)

    def pause(self, paused: bool) -> None:
        self.sequence.paused = paused

    def abort(self) -> None:
        self.sampler.finish_reason = "cancelled"
        self._send(Sampled(self.id), last=True)

    def fail(self, error: RingserveError) -> None:
        self.release()
        self._outbox.add(Failed.of(self.id, error))
        self._ended(self.id)

    def release(self) -> None:
        self._scheduler.remove(self.sequence)

    def _send(self, output: Sampled, last: bool) -> None:
        sequence = self.sequence
        if self._ring is not None:
            length = sequence.num_tokens if last else sequence.num_computed + 1
            output.evicted_tokens = self._ring.evicted(length)
            self._outbox.evicted_tokens += output.evicted_tokens - self._evicted
            self._evicted = output.evicted_tokens
        output.cached_tokens = sequence.cached_tokens or 0
        self._outbox.outputs.append(output)
        if last:
            self.sampler.finish(output)
            self.release()
            self._ended(self.id)


def add_choices(
    request: AddRequest,
    requests: dict[int, RequestState],
    samplers: SamplerFactory,
    layout: CacheLayout,
    scheduler: Scheduler,
    outbox: Outbox,
) -> None:
    """Start one sequence for each choice. They stay in `requests` until they end."""
    params, prompt, shape = request.params, array("i", request.prompt), request.ring
    siblings: list[Sequence] = []
    for index, sampler in enumerate(samplers.make(request.id, params, prompt, shape)):
        pool, id = scheduler.pool, request.id + index
        memory = BlockTable(pool, layout) if shape is None else Ring(pool, layout, shape)
        sequence = Sequence(memory, prompt, samples=sampler.finish_reason is None)
        sequence.scope, sequence.siblings = request.scope if request.caches else None, siblings
        sequence.owner, sequence.priority = request.scope.owner, request.priority
        siblings.append(sequence)
        requests[id] = state = RequestState(id, sequence, sampler, scheduler, outbox, requests.pop)
        if index == 0:
            state.uncounted_prompt = len(prompt)
            sequence.scored_from = UNBOUNDED if params.prompt_logprobs is None else 0
        state.start()
