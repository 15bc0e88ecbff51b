"""Every query of a ring or a fork sees exactly the sinks, pins, archive and window."""

import random

import pytest

from ringserve.scheduling.archive import UNIT
from ringserve.scheduling.fork import Fork
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence
from tests.support.ledger import Ledger, layout


class Walk:
    """One stream, with the positions that it ought to keep worked out beside it."""

    def __init__(self, shape, windows=(None,), origin=0, budget=64, favourite=None):
        self.shape, self.origin, self.favourite = shape, origin, favourite
        self.layout = layout(windows)
        self.pool = BlockPool(1000)
        limits = Limits(
            max_num_seqs=4, max_tokens=budget, max_logits_requests=4, reservable_blocks=800
        )
        self.scheduler = Scheduler(self.pool, limits)
        self.ledger = Ledger(self.layout)
        self.ring = Ring(self.pool, self.layout, shape, origin)
        self.stream = Sequence(self.ring)
        assert self.scheduler.open(self.stream)
        self.tokens = {self.stream: []}
        self.pins = {}
        self.frozen = {}  # what an ask keeps
        self.serial = 0

    def fresh(self, count):
        self.serial += count
        return list(range(self.serial - count, self.serial))

    def append(self, count):
        tokens = self.fresh(count)
        self.tokens[self.stream] += tokens
        self.stream.extend(tokens)
        self.scheduler.wake(self.stream)

    def kept(self):
        kept = set(range(self.origin, self.origin + self.shape.sinks)).union(*self.pins.values())
        first_archived = self.shape.sinks + self.shape.pin_budget
        archived = [span for span in self.ring.spans if span.slot >= first_archived]
        assert len(archived) * UNIT <= self.shape.archive
        return kept.union(*(range(span.start, span.end) for span in archived))

    def ask(self, count):
        stream, question = self.stream, self.fresh(count)
        pending = stream.tokens(stream.num_computed, stream.num_tokens)
        ask = Sequence(Fork(self.ring, stream.num_computed), [*pending, *question], samples=True)
        ask.in_stream = True
        self.tokens[ask], self.frozen[ask] = self.tokens[stream] + question, self.kept()
        self.ring.held_from = stream.num_computed
        self.scheduler.add(ask)
        return ask

    def end(self, ask):
        self.scheduler.remove(ask)
        self.ring.held_from = None

    def run(self):
        while batch := self.scheduler.schedule():
            self.ledger.edit(self.pool.take_edits())
            chunks = [
                (scheduled.sequence, chunk) for scheduled in batch for chunk in scheduled.chunks
            ]
            for sequence, chunk in chunks:
                self.ledger.store(chunk, self.label(sequence))
            for sequence, chunk in chunks:
                self.check(sequence, chunk)
            self.scheduler.commit(batch, [self.probe(c) for _, c in chunks if c.probe])

    def label(self, sequence):
        return lambda position: self.tokens[sequence][position - self.origin]

    def check(self, sequence, chunk):
        kept = self.frozen[sequence] if sequence in self.frozen else self.kept()
        for row in range(len(chunk.token_ids)):
            t = chunk.position + row
            oldest = max(self.origin, t - self.shape.window + 1)
            positions = [*sorted(p for p in kept if p < oldest), *range(oldest, t + 1)]
            for group in range(len(chunk.segments)):
                expected = self.ledger.expected(group, positions, self.label(sequence))
                assert self.ledger.read(chunk, group, row) == expected

    def probe(self, chunk):
        seen = {p for p, _, _ in self.ledger.read(chunk, 0, len(chunk.token_ids) - 1)}
        return [
            (p in seen) * (100.0 if p == self.favourite else p * 7919 % 101 / 101 + p % 4096 / 300)
            for segment in chunk.segments[0]
            for p in range(segment.start, segment.end)
        ]


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_appends_pins_asks_and_rewinds(seed):
    rng = random.Random(seed)
    archived = seed % 5 == 0
    shape = RingShape(
        window=128 if archived else rng.choice([1, 2, 7, 24]),
        sinks=rng.choice([0, 4, 30]),
        pin_budget=24,
        archive=32 * archived,
        slack=100 if archived else 20,
    )
    windows = (None,) if archived else rng.choice([(None,), (None, 6), (30, 6)])
    walk = Walk(shape, windows, rng.choice([0, 10**12]), budget=rng.choice([1, 9, 64]))
    stream, ring = walk.stream, walk.ring
    for _ in range(40):
        action, count = rng.random(), rng.randint(1, 12)
        if action < 0.3 and sum(map(len, walk.pins.values())) + count <= shape.pin_budget:
            start = stream.num_tokens
            walk.pins[ring.pin(start, start + count)] = range(start, start + count)
            walk.append(count)
        elif action < 0.45 and walk.pins:
            handle = rng.choice(list(walk.pins))
            ring.unpin(handle, stream.num_computed)
            del walk.pins[handle]
        elif action < 0.6:
            ask = walk.ask(rng.randint(1, 50))
            walk.append(rng.randint(0, 2 * shape.slack))
            ask.paused = True  # the appends get as far ahead as they can
            walk.run()
            assert stream.num_computed == min(
                stream.num_tokens - 1, ask.memory.origin + shape.slack
            ) or (stream.num_tokens == walk.origin)
            ask.paused = False
            walk.run()
            assert ask.num_computed == ask.num_tokens
            walk.end(ask)
        elif action < 0.75 and stream.num_tokens > walk.origin:
            walk.append(shape.slack)
            walk.run()
            dropped = rng.choice([1, shape.slack])
            stream.truncate(stream.num_tokens - dropped)
            del walk.tokens[stream][-dropped:]
        else:
            walk.append(rng.randint(1, 70))
        walk.run()
        assert not stream.remaining
        if windows[0] is None:
            gone = range(walk.origin, stream.num_tokens - shape.window)
            assert ring.evicted(stream.num_tokens) == len(set(gone) - walk.kept())
    assert walk.pool.num_blocks - walk.pool.available == ring.num_blocks
    walk.scheduler.remove(stream)
    walk.ledger.edit(walk.pool.take_edits())
    assert not walk.ledger.slots


ARCHIVED = RingShape(window=128, sinks=4, archive=32, slack=64)


def test_the_archive_keeps_what_draws_attention():
    walk = Walk(ARCHIVED, favourite=100)
    walk.append(900)
    walk.run()
    assert 100 in walk.kept()
    assert len(walk.kept()) == 4 + 32


def test_the_archive_does_not_depend_on_chunking_or_on_rewound_tokens():
    whole, pieces = Walk(ARCHIVED), Walk(ARCHIVED, budget=7)
    whole.append(600)
    whole.run()
    for _ in range(12):
        pieces.append(50 + 60)
        pieces.run()
        pieces.stream.truncate(pieces.stream.num_tokens - 60)
        del pieces.tokens[pieces.stream][-60:]
    assert pieces.ring.spans == whole.ring.spans


def test_a_default_ring_is_within_a_tenth_of_its_tokens():
    blocks = RingShape(window=4096, sinks=4).num_blocks(layout(block_size=16))
    assert blocks * 16 <= 1.1 * 4100


def test_layers_with_their_own_window_keep_only_that():
    shape = RingShape(window=4096, sinks=4)
    assert list(shape.group_blocks(layout((None, 512), 16))) == [(4096, 273, 1), (512, 49, 0)]


@pytest.mark.parametrize("seed", range(10))
def test_a_rewind_beyond_the_slack_loses_only_the_windows_oldest_tokens(seed):
    rng = random.Random(seed)
    shape = RingShape(window=120, sinks=4, pin_budget=30, slack=20)
    walk = Walk(shape, budget=rng.choice([9, 64]))
    stream, check, walk.floor = walk.stream, walk.ledger.expected, 0
    # Lost tokens keep their places until they leave the window, but are not seen.
    walk.ledger.expected = lambda group, positions, label: [
        each
        for each in check(group, positions, label)
        if each[0] >= walk.floor or each[0] in walk.kept()
    ]
    for turn in range(4):
        start = stream.num_tokens + rng.randint(4, 30)
        walk.append(start - stream.num_tokens)
        walk.run()
        walk.pins[walk.ring.pin(start, start + 5)] = range(start, start + 5)
        dropped = shape.reach(walk.layout) if turn == 0 else rng.randint(21, 120)
        walk.append(rng.randint(5, 40) + dropped)
        walk.run()
        walk.floor = max(walk.floor, stream.num_tokens - shape.slack - shape.window)
        stream.truncate(stream.num_tokens - dropped)
        del walk.tokens[stream][-dropped:]
        ask = walk.ask(rng.randint(1, 50))
        walk.run()
        walk.end(ask)
    assert walk.floor > 0
