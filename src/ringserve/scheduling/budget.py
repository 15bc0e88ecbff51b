"""Shares a step's tokens: decoding sequences first, then prompts, then drafts."""

from collections.abc import Collection, Container

from ringserve.scheduling.ring import Ring
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.slices import Limits, Slice

MAX_PREFILL_WAIT = 4  # steps in which decoding may take the whole budget
# A larger step is bound by arithmetic, where a guessed token costs as much as a real one.
MAX_TOKENS_WITH_DRAFTS = 32


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.prefill_tokens = limits.max_tokens  # in a step that also decodes; see `Pacer`
        self._limits = limits
        self._clock = 0
        self._steps_without_prefill = 0

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def share(self, running: Collection[Sequence], carried: Container[Sequence]) -> list[Slice]:
        """Among equals, the sequence that was served longest ago comes first."""
        limits = self._limits
        active = [sequence for sequence in running if sequence.remaining and not sequence.paused]
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in sorted(active, key=lambda sequence: sequence.last_served):
            if sequence.in_flight and sequence not in carried:
                continue
            (decoding if sequence.in_flight or sequence.remaining == 1 else prompts).append(
                sequence
            )
        ready = decoding + prompts
        self._steps_without_prefill = self._steps_without_prefill + 1 if prompts else 0
        if self._steps_without_prefill > MAX_PREFILL_WAIT:
            ready.insert(0, ready.pop(len(decoding)))

        slices: list[Slice] = []
        seats = min(limits.max_sequences, -(-len(active) // limits.stages))
        tokens, logits_requests, prefill = (
            limits.max_tokens,
            limits.max_logits_requests,
            limits.max_tokens,
        )
        if prompts and any(sequence.decodes for sequence in active):
            prefill = self.prefill_tokens
        for sequence in ready:
            if not tokens or not logits_requests or len(slices) == seats:
                break
            is_prompt = not sequence.in_flight and sequence.remaining > 1
            if is_prompt and not prefill:
                continue
            sequence.last_served = self.tick()
            piece = self._slice(sequence, min(tokens, prefill) if is_prompt else 1, logits_requests)
            if piece is not None:
                slices.append(piece)
                tokens -= piece.end - piece.start
                logits_requests -= len(piece.scored) + piece.samples
                if is_prompt:
                    prefill -= piece.end - piece.start
                    self._steps_without_prefill = 0
        spare = MAX_TOKENS_WITH_DRAFTS - (limits.max_tokens - tokens)
        self._add_drafts(slices, min(tokens, logits_requests, spare))
        return slices

    def _slice(self, sequence: Sequence, tokens: int, logits_requests: int) -> Slice | None:
        if sequence.in_flight:
            start = sequence.known
            end = min(start + 1, self._horizon(sequence))
        else:
            start = sequence.computed
            end = start + min(sequence.remaining, tokens)
            end = min(end, max(start, sequence.scored_from) + logits_requests)
        if isinstance(sequence.memory, Ring):
            end = min(end, sequence.memory.limit(sequence.computed))
        return Slice(sequence, start, end) if end > start else None

    def _add_drafts(self, slices: list[Slice], room: int) -> None:
        for piece in slices:
            sequence = piece.sequence
            if room > 0 and sequence.draft and piece.samples and not piece.carried:
                end = min(piece.end + room, self._horizon(sequence))
                if isinstance(sequence.memory, Ring):
                    end = min(end, sequence.memory.draft_limit(piece.start, piece.end))
                piece.draft = sequence.draft[: max(0, end - piece.end)]
                room -= len(piece.draft)

    def _horizon(self, sequence: Sequence) -> int:
        """Past this length the keys would need a longrope model's other factors."""
        return self._limits.long_rope_after + sequence.long_rope * sequence.known
