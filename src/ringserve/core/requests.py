"""The core's state of one choice of a request, or of an ask."""

from collections.abc import Callable
from dataclasses import dataclass

from ringserve.core.batch import Outbox
from ringserve.core.messages import Failed, Sampled
from ringserve.core.sampling import Sampler
from ringserve.errors import RingserveError
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.step import UNBOUNDED, ScoredToken


@dataclass(eq=False)
class RequestState:
    id: int
    sequence: Sequence
    sampler: Sampler
    scheduler: Scheduler
    outbox: Outbox
    ended: Callable[[int], object]  # is called with the id once the sequence's blocks are released
    uncounted_prompt: int = 0  # tokens that the metrics have yet to count
    _evicted: int = 0

    def __post_init__(self) -> None:
        self.num_prompt_logprobs = self.sampler.params.prompt_logprobs or 0
        self.sequence.task = self

    def start(self) -> None:
        """With `max_tokens` 0, only a prompt that is to be scored has to be run."""
        sequence = self.sequence
        self.scheduler.add(sequence)
        if not sequence.samples and (sequence.scored_from > 0 or not sequence.remaining):
            self.outbox.prompt_tokens += self.uncounted_prompt
            self._send(Sampled(self.id), last=True)

    def update(self, scores: list[ScoredToken] | None, token: ScoredToken | None) -> None:
        sequence, sampler, outbox = self.sequence, self.sampler, self.outbox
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
        self.outbox.add(Failed.of(self.id, error))
        self.ended(self.id)

    def release(self) -> None:
        self.scheduler.remove(self.sequence)

    def _send(self, output: Sampled, last: bool) -> None:
        sequence = self.sequence
        if isinstance(ring := sequence.memory, Ring):
            length = sequence.num_tokens if last else sequence.num_computed + 1
            output.evicted_tokens = ring.evicted(length)
            self.outbox.evicted_tokens += output.evicted_tokens - self._evicted
            self._evicted = output.evicted_tokens
        output.cached_tokens = sequence.cached_tokens or 0
        self.outbox.outputs.append(output)
        if last:
            self.sampler.finish(output)
            self.release()
            self.ended(self.id)
