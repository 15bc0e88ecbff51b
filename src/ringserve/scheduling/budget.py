"""Shares a step's tokens: decoding sequences first, then prompts, then drafts."""

from collections.abc import Collection, Container

from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import Limits, ScheduledSequence
from ringserve.scheduling.sequence import Sequence

MAX_PREFILL_WAIT = 4  # steps in which decoding may take the whole budget
# A larger step is bound by arithmetic, where a guessed token costs as much as a real one.
MAX_TOKENS_WITH_DRAFTS = 32


class TokenBudget:
    def __init__(self, limits: Limits) -> None:
        self.prefill_tokens = limits.max_tokens  # in a step that also decodes; see `Pacer`
        self._limits = limits
        self._clock = 0
        self._steps_without_prefill = 0

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def share(
        self, running: Collection[Sequence], placeholders: Container[Sequence]
    ) -> list[ScheduledSequence]:
        """Among equals, the sequence that was served longest ago comes first."""
        limits = self._limits
        active = [sequence for sequence in running if sequence.remaining and not sequence.paused]
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in sorted(active, key=lambda sequence: sequence.last_served):
            if sequence.in_flight and sequence not in placeholders:
                continue
            (decoding if sequence.in_flight or sequence.remaining == 1 else prompts).append(
                sequence
            )
        ready = decoding + prompts
        self._steps_without_prefill = self._steps_without_prefill + 1 if prompts else 0
        if self._steps_without_prefill > MAX_PREFILL_WAIT:
            ready.insert(0, ready.pop(len(decoding)))

        batch: list[ScheduledSequence] = []
        free_seqs = min(limits.max_num_seqs, -(-len(active) // limits.stages))
        tokens, logits_requests, prefill = (
            limits.max_tokens,
            limits.max_logits_requests,
            limits.max_tokens,
        )
        if prompts and any(sequence.decodes for sequence in active):
            prefill = self.prefill_tokens
        for sequence in ready:
            if not tokens or not logits_requests or len(batch) == free_seqs:
                break
            is_prompt = not sequence.in_flight and sequence.remaining > 1
            if is_prompt and not prefill:
                continue
            sequence.last_served = self.tick()
            scheduled = self._slice(
                sequence, min(tokens, prefill) if is_prompt else 1, logits_requests
            )
            if scheduled is not None:
                batch.append(scheduled)
                tokens -= scheduled.end - scheduled.start
                logits_requests -= len(scheduled.scored) + scheduled.samples
                if is_prompt:
                    prefill -= scheduled.end - scheduled.start
                    self._steps_without_prefill = 0
        spare = MAX_TOKENS_WITH_DRAFTS - (limits.max_tokens - tokens)
        self._add_drafts(batch, min(tokens, logits_requests, spare))
        return batch

    def _slice(
        self, sequence: Sequence, tokens: int, logits_requests: int
    ) -> ScheduledSequence | None:
        if sequence.in_flight:
            start = sequence.num_tokens
            end = min(start + 1, self._horizon(sequence))
        else:
            start = sequence.num_computed
            end = start + min(sequence.remaining, tokens)
            end = min(end, max(start, sequence.scored_from) + logits_requests)
        if isinstance(sequence.memory, Ring):
            end = min(end, sequence.memory.limit(sequence.num_computed))
        return ScheduledSequence(sequence, start, end) if end > start else None

    def _add_drafts(self, batch: list[ScheduledSequence], room: int) -> None:
        for scheduled in batch:
            sequence = scheduled.sequence
            if room > 0 and sequence.draft and scheduled.samples and not scheduled.has_placeholder:
                end = min(scheduled.end + room, self._horizon(sequence))
                if isinstance(sequence.memory, Ring):
                    end = min(end, sequence.memory.draft_limit(scheduled.start, scheduled.end))
                scheduled.draft = sequence.draft[: max(0, end - scheduled.end)]
                room -= len(scheduled.draft)

    def _horizon(self, sequence: Sequence) -> int:
        """Past this length the keys would need a longrope model's other factors."""
        return self._limits.long_rope_after + sequence.long_rope * sequence.num_tokens
