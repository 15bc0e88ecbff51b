"""Random arrivals, cancels, pauses and pressure, against a cache of labels."""

import random
from array import array
from collections import Counter

import pytest

from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import PrefixCache, Scope
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable, peak_blocks
from tests.support.ledger import Ledger, layout

MAX_LEN = 96


class World:
    def __init__(
        self, windows=(None,), spare=40, caching=False, max_num_seqs=6, budget=24, logits_requests=8
    ):
        self.layout = layout(windows)
        self.now = 0.0
        prefixes = PrefixCache(50, lambda: self.now) if caching else None
        self.pool = BlockPool(peak_blocks(self.layout, MAX_LEN, budget) + spare, prefixes)
        self.limits = Limits(
            max_num_seqs=max_num_seqs,
            max_tokens=budget,
            max_logits_requests=logits_requests,
            reservable_blocks=spare,
        )
        self.scheduler = Scheduler(self.pool, self.limits)
        self.ledger = Ledger(self.layout)
        self.history = {}  # each live sequence's tokens
        self.goal = {}
        self.scored = Counter()
        self.num_computed = 0

    def add(self, prompt, new_tokens, n=1, shape=None, scope=None, scored=False):
        siblings = []
        for index in range(n):
            table = BlockTable(self.pool, self.layout)
            memory = Ring(self.pool, self.layout, shape) if shape else table
            sequence = Sequence(memory, prompt, samples=True)
            sequence.siblings, sequence.owner = siblings, scope.owner if scope else ""
            sequence.scope = None if shape else scope or Scope()
            if scored and index == 0:
                sequence.scored_from = 0
            siblings.append(sequence)
            self.history[sequence], self.goal[sequence] = list(prompt), len(prompt) + new_tokens
            self.scheduler.add(sequence)
        return list(siblings)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.history[sequence]

    def step(self, rng=random):
        self.now += 1
        batch = self.scheduler.schedule()
        self.ledger.edit(self.pool.take_edits())
        assert len(batch) <= self.limits.max_num_seqs
        assert sum(scheduled.end - scheduled.start for scheduled in batch) <= self.limits.max_tokens
        assert (
            sum(len(scheduled.scored) + scheduled.samples for scheduled in batch)
            <= self.limits.max_logits_requests
        )
        for scheduled in batch:
            self.num_computed += scheduled.end - scheduled.start
            for chunk in scheduled.chunks:
                for block in self.ledger.store(chunk, self.label(scheduled.sequence)):
                    assert self.pool.references[block] == 1, "written while shared"
        for scheduled in batch:
            self.check_reads(scheduled)
            self.scored.update((scheduled.sequence, position) for position in scheduled.scored)
        sampled = [scheduled.sequence for scheduled in batch if scheduled.samples]
        self.scheduler.commit(batch, [])
        for sequence in sampled:
            token = rng.randrange(3)
            sequence.extend([token])
            sequence.scored_from = 1 << 62
            self.history[sequence].append(token)
            if sequence.num_tokens == self.goal[sequence]:
                self.end(sequence)
        self.check_references()
        return batch

    def label(self, sequence):
        tokens, scope = self.history[sequence], sequence.scope
        return lambda p: (scope and (scope.owner, scope.salt), hash(tuple(tokens[: p + 1])))

    def check_reads(self, scheduled):
        memory, label = scheduled.sequence.memory, self.label(scheduled.sequence)
        for chunk in scheduled.chunks:
            tokens = self.history[scheduled.sequence][chunk.position :][: len(chunk.token_ids)]
            assert list(chunk.token_ids) == tokens
            for row in {0, len(tokens) - 1}:
                t = chunk.position + row
                positions = range(t + 1)
                if isinstance(memory, Ring):
                    shape = memory.shape
                    positions = [p for p in positions if p < shape.sinks or p > t - shape.window]
                for group in range(len(chunk.segments)):
                    expected = self.ledger.expected(group, positions, label)
                    assert self.ledger.read(chunk, group, row) == expected

    def check_references(self):
        held = Counter()
        for sequence in self.history:
            memory = sequence.memory
            if isinstance(memory, Ring):
                held.update(block for group in memory.groups for block in group.ring + group.kept)
            else:
                for blocks, first in zip(memory.groups, memory.first_held, strict=True):
                    held.update(blocks[first:])
        assert held == self.pool.references
        tables = [each.memory for each in self.history if isinstance(each.memory, BlockTable)]
        assert self.pool.empty_slots == sum(table.empty_slots for table in tables)
        assert self.scheduler.reserved_blocks <= self.limits.reservable_blocks

    def drain(self):
        while self.history:
            assert self.step(), "work is left, and none of it runs"


@pytest.mark.parametrize("seed", range(60))
def test_no_block_leaks_or_is_written_while_shared_and_nothing_starves(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (None, 12), (20,), (None, 9, 9)])
    world = World(
        windows,
        spare=rng.choice([8, 16, 40]) * len(windows),
        caching=seed % 2,
        max_num_seqs=rng.choice([1, 3, 12]),
        budget=rng.choice([3, 24, 64]),
        logits_requests=rng.choice([2, 8, 64]),
    )
    stems = [[rng.randrange(3) for _ in range(60)] for _ in range(2)]
    to_score, cancelled = {}, set()
    for _ in range(150):
        if rng.random() < 0.25:
            prompt = rng.choice(stems)[: rng.randint(1, 60)] + [rng.randrange(3)] * rng.randrange(5)
            shape = RingShape(window=rng.randint(1, 24), sinks=rng.randrange(6), slack=16)
            scored = rng.random() < 0.2
            first, *_ = world.add(
                prompt,
                rng.randint(1, MAX_LEN - len(prompt)),
                n=rng.choice([1, 1, 3]),
                shape=shape if rng.random() < 0.25 else None,
                scope=Scope(rng.choice("ab"), rng.choice([None, "salt"])),
                scored=scored,
            )
            if scored:
                to_score[first] = len(prompt) - 1
        if world.history and rng.random() < 0.1:
            victim = rng.choice(list(world.history))
            cancelled.add(victim)
            world.end(victim)
        if world.history and rng.random() < 0.1:
            for sequence in rng.choice(list(world.history)).siblings:
                sequence.paused = rng.random() < 0.5 if len(sequence.siblings) == 1 else False
        world.step(rng)
    for sequence in world.history:
        sequence.paused = False
    world.drain()

    for sequence in to_score.keys() - cancelled:
        assert all(world.scored[sequence, p] == 1 for p in range(to_score[sequence]))
    world.now += 100
    world.step()
    assert world.pool.available == world.pool.num_blocks
    assert world.scheduler.reserved_blocks == 0
    assert not world.ledger.slots, "a freed block was not zeroed"


def test_a_long_request_ends_under_an_endless_flood_of_short_ones():
    world = World(spare=2, max_num_seqs=12)
    [long] = world.add([1] * 50, MAX_LEN - 50)
    for _ in range(300):
        world.add([2] * 9, 12)
        world.step()
        if long not in world.history:
            break
    assert long not in world.history
    assert world.scheduler.preemptions


def test_a_prompt_advances_although_decoding_could_take_every_step():
    world = World(spare=100, max_num_seqs=12, budget=4)
    for _ in range(4):
        world.add([1], 90)
    world.step()
    [prompt] = world.add([2] * 8, 1)
    for _ in range(8):
        world.step()
    assert prompt not in world.history


def test_a_bulk_prompt_delays_a_short_one_by_at_most_a_step():
    world = World()
    world.add([1] * 5000, 1, shape=RingShape(window=16, sinks=4, slack=32))
    world.step()
    [short] = world.add([2] * 10, 1)
    world.step()
    world.step()
    assert short not in world.history


@pytest.mark.parametrize("windows", [(None,), (None, 12)])
@pytest.mark.parametrize("new_tokens", [1, 4])
def test_choices_share_the_full_blocks_of_their_prompt(windows, new_tokens):
    world = World(windows)
    world.add([1] * 67, new_tokens, n=4)
    world.drain()
    assert world.num_computed == 64 + 4 * (3 + new_tokens - 1)


def hits(world, scope):
    [sequence] = world.add([1] * 33, 1, scope=scope)
    world.drain()
    return sequence.cached_tokens


def test_prefixes_stay_within_their_key_and_salt_and_expire():
    world = World(caching=True)
    assert [hits(world, Scope("a")), hits(world, Scope("a"))] == [0, 32]
    assert [hits(world, Scope("b")), hits(world, Scope("a", "salt"))] == [0, 0]
    world.now += 51
    assert hits(world, Scope("a")) == 0


def test_erasing_a_user_takes_the_prefixes_that_they_share_with_others():
    world = World(caching=True)
    cache = world.pool.prefixes
    hits(world, Scope("a", user="one"))
    assert cache.erase("b") == cache.erase("a", "two") == []
    hits(world, Scope("a", user="two"))
    assert len(cache.erase("a", "two")) == 4


def test_a_stream_opens_by_preempting_but_leaves_room_for_the_longest_request():
    world = World(spare=14)
    for _ in range(3):
        world.add([1] * 50, 20)
    for _ in range(8):
        world.step()
    shape = RingShape(window=16, sinks=4, slack=16)
    streams = [Sequence(Ring(world.pool, world.layout, shape)) for _ in range(3)]
    assert [world.scheduler.open(stream) for stream in streams] == [True, True, False]
    assert world.scheduler.preemptions
    for stream in streams[:2]:
        world.history[stream] = []
    world.add([2] * 90, 6)
    while len(world.history) > 2:
        assert world.step()


def test_a_sequence_keeps_a_bounded_history_and_zeroes_it():
    world = World()
    sequence = Sequence(BlockTable(world.pool, world.layout))
    for _ in range(1000):
        sequence.extend([7] * 10)
        sequence.num_computed = sequence.num_tokens - 1
        sequence.forget(50)
    assert 51 <= len(sequence.tokens(0, sequence.num_tokens)) <= 112
    sequence.wipe()
    assert set(sequence.tokens(0, sequence.num_tokens)) == set(array("i", [0]))
