"""Shares one step among the running sequences. docs/scheduling.md states the policy."""

from collections import Counter
from collections.abc import Callable, Collection, Container
from enum import IntEnum
from math import ceil
from operator import attrgetter

from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import Limits, ScheduledSequence
from ringserve.scheduling.sequence import Sequence
from ringserve.step import UNBOUNDED

# A larger step is bound by arithmetic, where a draft token costs as much as a real one.
MAX_TOKENS_WITH_DRAFTS = 32
SHORT_QUANTA = 6  # a prefill with at most this many quanta left is short
# Beside its quantum, slower work gets this many tokens for each token of the quicker work.
TOKENS_PER_QUICK_TOKEN = 2

_in_turn = attrgetter("priority", "last_served")


class Lane(IntEnum):
    DECODE = 0
    SHORT_PREFILL = 1
    LONG_PREFILL = 2


_DECODE = Lane.DECODE  # an enum's attribute is slow to read
_WEIGHTS = {Lane.DECODE: 8, Lane.SHORT_PREFILL: 8, Lane.LONG_PREFILL: 1}


class Group:
    """One key's streams or its requests, in one lane, with the tokens that each is to get."""

    def __init__(
        self, owner: str, in_stream: bool, lane: Lane, wanted: dict[Sequence, int]
    ) -> None:
        self.owner, self.in_stream, self.lane = owner, in_stream, lane
        self.sequences = sorted(wanted, key=_in_turn)
        self.tokens = list(map(wanted.__getitem__, self.sequences))

    def logits(self) -> list[int]:
        """How many rows of logits each sequence needs: one for each token sampled or scored."""
        if self.lane is _DECODE:
            return self.tokens
        return [
            max(0, count - max(0, min(each.scored_from, each.num_tokens - 1) - each.num_computed))
            for each, count in zip(self.sequences, self.tokens, strict=True)
        ]

    def cut_tokens(self, costs: list[int], share: int) -> None:
        """Serve the sequences in turn while the share lasts. A token less costs one unit less."""
        if share >= sum(costs):
            return
        kept = {}
        for sequence, count, cost in zip(self.sequences, self.tokens, costs, strict=True):
            paid = min(cost, share)
            share -= paid
            if count + paid > cost:
                kept[sequence] = count + paid - cost
        self.sequences, self.tokens = list(kept), list(kept.values())

    def cut_sequences(self, _costs: list[int], share: int) -> None:
        del self.sequences[share:], self.tokens[share:]


def _fit(
    groups: list[Group],
    total: int,
    costs: Callable[[Group], list[int]] = attrgetter("tokens"),
    cut: Callable[[Group, list[int], int], None] = Group.cut_tokens,
) -> None:
    """Max-min fairness: equal parts of `total` for keys, and a key's part split by lane.

    What a group does not need goes to the others.
    """
    wanted = {group: each for group in groups if sum(each := costs(group))}
    demands = {group: sum(each) for group, each in wanted.items()}
    if sum(demands.values()) <= total:
        return
    # One unit each comes first, so that groups take turns if there are more groups than units.
    served = sorted(demands, key=lambda group: group.sequences[0].last_served)[:total]
    shares = dict.fromkeys(demands, 0)
    key_weights: Counter[str] = Counter()
    for group in served:
        key_weights[group.owner] += _WEIGHTS[group.lane]
    weights = {group: _WEIGHTS[group.lane] / key_weights[group.owner] for group in served}
    left, weight_left = total - len(served), float(len(key_weights))
    for group in sorted(served, key=lambda group: demands[group] / weights[group]):
        more = min(demands[group] - 1, left, ceil(left * weights[group] / weight_left))
        shares[group] = 1 + more
        left, weight_left = left - more, weight_left - weights[group]
    for group, share in shares.items():
        cut(group, wanted[group], share)


def _keep_step_short(groups: list[Group], quantum: int) -> None:
    """Every token of a step delays all the others, so bulk work gives way to quick work."""
    parties: dict[tuple[str, bool], list[Group]] = {}
    for group in groups:
        parties.setdefault((group.owner, group.in_stream), []).append(group)
    if len(parties) == 1 and not groups[0].in_stream:
        return  # one key's requests alone are a batch job, for which throughput counts most

    def tokens(among: list[Group], *lanes: Lane) -> int:
        return sum(sum(group.tokens) for group in among if group.lane in lanes)

    quick = (tokens(party, Lane.DECODE, Lane.SHORT_PREFILL) for party in parties.values())
    if least := min(filter(None, quick), default=0):
        for (_, in_stream), party in parties.items():
            if not in_stream:
                _fit(party, quantum + TOKENS_PER_QUICK_TOKEN * least)
    for lane in (Lane.SHORT_PREFILL, Lane.DECODE):
        if count := tokens(groups, lane):
            slower = [group for group in groups if group.lane > lane]
            _fit(slower, quantum + TOKENS_PER_QUICK_TOKEN * count)


class TokenBudget:
    def __init__(self, limits: Limits) -> None:
        self.prefill_tokens = limits.max_tokens  # in a step that also decodes; see `Pacer`
        # A draft model sets the drafts of a step's sequences, and is told how many tokens fit.
        self.propose: Callable[[list[ScheduledSequence], int], None] = lambda batch, room: None
        self._limits = limits
        self._clock = 0

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def share(
        self, running: Collection[Sequence], placeholders: Container[Sequence]
    ) -> list[ScheduledSequence]:
        limits = self._limits
        groups, num_active, decodes = self._groups(running, placeholders)
        prefill = [group for group in groups if group.lane is not _DECODE]
        if prefill and decodes:
            _fit(prefill, self.prefill_tokens)
        if len(groups) > 1:
            _keep_step_short(groups, limits.prefill_quantum)
        _fit(groups, limits.max_tokens)
        max_num_seqs = min(limits.max_num_seqs, ceil(num_active / limits.stages))
        _fit(groups, max_num_seqs, lambda group: [1] * len(group.tokens), Group.cut_sequences)
        _fit(groups, limits.max_logits_requests, Group.logits)

        batch = []
        for group in groups:
            for sequence, count in zip(group.sequences, group.tokens, strict=True):
                sequence.last_served = self._clock = self._clock + 1
                start = sequence.num_tokens if sequence.in_flight else sequence.num_computed
                batch.append(ScheduledSequence(sequence, start, start + count))
        room = 0
        if (tokens := sum(sum(group.tokens) for group in groups)) < MAX_TOKENS_WITH_DRAFTS:
            rows = limits.max_logits_requests - sum(sum(group.logits()) for group in groups)
            room = min(rows, min(limits.max_tokens, MAX_TOKENS_WITH_DRAFTS) - tokens)
        self.propose(batch, room)
        if room > 0:
            self._add_drafts(batch, room)
        return batch

    def _groups(
        self, running: Collection[Sequence], placeholders: Container[Sequence]
    ) -> tuple[list[Group], int, bool]:
        """Also, counting those in flight, how many sequences have work and whether any decodes."""
        wanted: dict[tuple[str, bool, Lane], dict[Sequence, int]] = {}
        num_active, decodes, short = 0, False, SHORT_QUANTA * self._limits.prefill_quantum
        for sequence in running:
            if sequence.paused or not (count := sequence.remaining):
                continue
            num_active += 1
            start, lane = sequence.num_computed, _DECODE
            if count == 1 and sequence.samples:
                decodes = True
            elif not sequence.in_flight:
                lane = Lane.SHORT_PREFILL if count <= short else Lane.LONG_PREFILL
            if sequence.in_flight:
                start, count = sequence.num_tokens, 1
                if sequence not in placeholders or start >= self._horizon(sequence):
                    continue
            if isinstance(memory := sequence.memory, Ring):
                count = min(count, memory.limit(sequence.num_computed) - start)
            elif memory.save_at:
                count = min([count, *(at - start for at in memory.save_at if at > start)])
            if count > 0:
                if (key := (sequence.owner, sequence.in_stream, lane)) not in wanted:
                    wanted[key] = {}
                wanted[key][sequence] = count
        groups = [Group(*key, each) for key, each in wanted.items()]
        return sorted(groups, key=attrgetter("lane")), num_active, decodes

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
        is_settled = sequence.long_rope or sequence.memory.fixed_context
        return UNBOUNDED if is_settled else self._limits.long_rope_after
