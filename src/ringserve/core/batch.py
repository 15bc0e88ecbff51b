"""A step in flight: its logits requests, and the results handed back to its sequences' tasks."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from ringserve.core.messages import EngineStats, Output
from ringserve.core.sampling import Sampler
from ringserve.errors import EngineError, RingserveError, safe_error
from ringserve.scheduling.scheduled import ScheduledSequence
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken, Step, StepResult

_NO_TOKEN = (
    "No token could be chosen: the model's output was not finite, or the sampling parameters rule "
    "out every token. Change them and try again."
)


@dataclass(slots=True)
class Outbox:
    """What tasks have to report. The loop sends it after each step."""

    outputs: list[Output] = field(default_factory=list)
    zero_first: bool = False
    step_began: float = 0.0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    evicted_tokens: int = 0
    drafted_at: list[int] = field(default_factory=list)  # see EngineStats
    kept_at: list[int] = field(default_factory=list)

    def add(self, output: Output) -> None:
        self.outputs.append(output)

    def stats(self, scheduler: Scheduler, block_size: int) -> EngineStats:
        used = scheduler.pool.num_blocks - scheduler.pool.available
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=used,
            stream_blocks=scheduler.stream_blocks,
            ordinary_slots=max(0, used - scheduler.reserved_blocks) * block_size,
            wasted_slots=scheduler.pool.empty_slots,
            prompt_tokens=self.prompt_tokens,
            generation_tokens=self.generation_tokens,
            evicted_tokens=self.evicted_tokens,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            blocks_zeroed=scheduler.pool.blocks_zeroed,
            drafted_tokens=scheduler.drafted_tokens,
            drafted_tokens_kept=scheduler.drafted_tokens_kept,
            drafted_at=tuple(self.drafted_at),
            kept_at=tuple(self.kept_at),
        )

    def count_draft(self, length: int, kept: int) -> None:
        for counts, end in ((self.drafted_at, length), (self.kept_at, kept)):
            counts += [0] * (end - len(counts))
            for position in range(end):
                counts[position] += 1


class Task(Protocol):
    """The owner of a sequence: one choice of a request, a stream, or an ask."""

    num_prompt_logprobs: int  # the alternatives that go with the score of a given token

    @property
    def sampler(self) -> Sampler | None: ...

    def update(self, scores: list[ScoredToken] | None, token: ScoredToken | None) -> None:
        """Take a step's results. This is called once more for each accepted draft token."""

    def fail(self, error: RingserveError) -> None: ...


class InFlightBatch:
    def __init__(self, scheduled: list[ScheduledSequence], scheduler: Scheduler) -> None:
        self.began = time.monotonic()
        self.scheduled = scheduled
        self.step = step = Step(scheduler.pool.take_edits())
        self._scheduler = scheduler
        self._failures: dict[Sequence, RingserveError] = {}
        self._ends: list[int] = []  # where each sequence's logits requests end
        row, requests = 0, step.logits_requests
        for each in scheduled:
            sequence, scored = each.sequence, each.scored
            if scored:
                targets = sequence.tokens(scored.start + 1, scored.stop + 1)
                for place, target in enumerate(targets, row + scored.start - each.start):
                    top = sequence.task.num_prompt_logprobs
                    requests.append(LogitsRequest(place, None, target, top))
            row += each.end - each.start
            if each.samples:
                try:
                    requests += sequence.task.sampler.logits_requests(
                        row - 1, each.draft, each.has_placeholder
                    )
                except Exception as error:  # it is in the step already, so it ends after the step
                    self._failures[sequence] = safe_error(error)
                    requests.append(LogitsRequest(row - 1, SamplingMetadata()))
                row += len(each.draft)
            self._ends.append(len(requests))
            step.chunks += each.chunks

    def placeholders(self) -> dict[Sequence, int] | None:
        """For async scheduling, the logits request that samples each sequence's next token.

        A sequence whose next sample depends on this token sits out the next step. None means that
        this step is to be waited for: it has a draft or a partial prefill, or half would sit out.
        """
        places, sitting_out = {}, 0
        for each, end in zip(self.scheduled, self._ends, strict=True):
            if each.is_void:
                continue
            if not each.samples or each.draft:
                return None
            if each.sequence.task.sampler.can_run_ahead:
                places[each.sequence] = end - 1
            else:
                sitting_out += 1
        return None if self._failures or sitting_out >= max(1, len(places)) else places

    def deliver(self, result: StepResult, outbox: Outbox) -> None:
        # Listed first, because a sequence that the commit preempts still gets its results.
        live = [not each.is_void for each in self.scheduled]
        self._scheduler.commit(self.scheduled, result.attention)
        tokens, end = result.tokens, 0
        for each, is_live, next_end in zip(self.scheduled, live, self._ends, strict=True):
            first, end, kept = end, next_end, self._scheduler.drafted_tokens_kept
            if is_live and (task := each.sequence.task) is not None:
                try:
                    self._update(each, task, tokens[first:end])
                except Exception as error:
                    task.fail(safe_error(error))
            if each.draft:
                outbox.count_draft(len(each.draft), self._scheduler.drafted_tokens_kept - kept)

    def _update(self, scheduled: ScheduledSequence, task: Task, tokens: list[ScoredToken]) -> None:
        sequence, scores = scheduled.sequence, None
        if self._failures and sequence in self._failures:
            raise self._failures.pop(sequence)
        if scheduled.scored:
            scores, tokens = tokens[: len(scheduled.scored)], tokens[len(scheduled.scored) :]
            if any(score.token_id < 0 for score in scores):
                raise EngineError(_NO_TOKEN)
        if not scheduled.samples:
            task.update(scores, None)
            return
        guessed = 0
        for token in tokens:
            if token.token_id < 0:
                raise EngineError(_NO_TOKEN)
            task.update(scores, token)
            # The next token counts only if the draft was right about this one.
            if token is tokens[-1] or token.token_id != scheduled.draft[guessed]:
                break
            if scheduled.is_void:
                return
            self._scheduler.keep_drafted_token(sequence)
            scores, guessed = None, guessed + 1
        if (sampler := task.sampler) is not None and sampler.drafter and not scheduled.is_void:
            sequence.draft = sampler.draft()
