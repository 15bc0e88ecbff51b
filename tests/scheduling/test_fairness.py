"""Nobody starves. Each case counts steps on the scheduler alone, with no model."""

import random
from collections import Counter

import pytest

from ringserve.scheduling.fork import Fork
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import PrefixCache, Scope
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from tests.support.ledger import layout

LAYOUT = layout(block_size=16)
ENDLESS = 1 << 40


class Node:
    """The default limits. A vocabulary of 152k allows 110 rows of logits, and one of 262k 64."""

    def __init__(self, blocks=100_000, logits=512, prefixes=None, max_num_seqs=256):
        limits = Limits(
            max_num_seqs=max_num_seqs,
            max_tokens=512,
            max_logits_requests=logits,
            reservable_blocks=blocks // 2,
        )
        self.scheduler = Scheduler(BlockPool(blocks, prefixes), limits)
        self.generated, self.computed, self.wanted = Counter(), Counter(), {}

    def request(self, prompt, max_tokens=ENDLESS, owner="", priority=0, memory=None):
        memory = memory or BlockTable(self.scheduler.pool, LAYOUT)
        sequence = Sequence(memory, [1] * prompt, samples=True)
        sequence.owner, sequence.priority = owner, priority
        sequence.in_stream = isinstance(memory, Fork)
        self.wanted[sequence] = max_tokens
        self.scheduler.add(sequence)
        return sequence

    def stream(self, owner=""):
        sequence = Sequence(Ring(self.scheduler.pool, LAYOUT, RingShape(window=64, sinks=4)), [1])
        sequence.owner = owner
        assert self.scheduler.open(sequence)
        return sequence

    def append(self, stream, tokens, generate=False):
        stream.extend([1] * tokens)
        stream.samples = generate
        self.scheduler.wake(stream)

    def step(self):
        batch = self.scheduler.schedule()
        assert batch, "work is left, and none of it runs"
        self.scheduler.pool.take_edits()
        self.scheduler.commit(batch, ())
        for scheduled in batch:
            sequence = scheduled.sequence
            self.computed[sequence] += scheduled.end - scheduled.start
            if scheduled.samples:
                sequence.append(1)
                self.generated[sequence] += 1
                if self.generated[sequence] == self.wanted.get(sequence):
                    self.scheduler.remove(sequence)
        return batch

    def steps_until(self, condition):
        for count in range(2000):
            if condition():
                return count
            self.step()
        pytest.fail("it starved")


@pytest.mark.parametrize("logits", [512, 110, 64])
def test_a_hundred_appends_pass_256_replies_at_any_vocabulary(logits):
    node = Node(logits=logits)
    replies = [node.request(4) for _ in range(256)]
    node.steps_until(lambda: all(node.generated[each] for each in replies))
    streams = [node.stream() for _ in range(100)]
    for stream in streams:
        node.append(stream, 30)
    before = node.generated.copy()
    assert node.steps_until(lambda: not any(each.remaining for each in streams)) <= 15
    assert all(node.generated[each] > before[each] for each in replies)


@pytest.mark.parametrize(("logits", "steps"), [(512, 4), (64, 16)])
def test_a_thousand_generates_all_take_turns(logits, steps):
    node = Node(logits=logits)
    streams = [node.stream() for _ in range(1000)]
    for stream in streams:
        node.append(stream, 0, generate=True)
    for _ in range(2 * steps):
        node.step()
    assert {node.generated[each] for each in streams} == {2, 3}


@pytest.mark.parametrize("owner", ["", "another key"])
def test_an_ask_goes_ahead_of_chats_that_queue_for_a_full_pool(owner):
    node, rng = Node(blocks=400), random.Random(0)
    stream = node.stream(owner)
    for _ in range(150):
        node.request(rng.randrange(100, 1500), rng.randrange(100, 600))
    for _ in range(10):
        for _ in range(7):
            node.step()
        assert len(node.scheduler.waiting) > 100
        ask = node.request(60, 1, owner, memory=Fork(stream.memory, stream.num_computed))
        assert node.steps_until(lambda ask=ask: node.computed[ask]) == 1
        assert node.steps_until(lambda ask=ask: node.generated[ask]) <= 10  # its own prefill


@pytest.mark.parametrize("blocks", [100_000, 300])
def test_a_key_that_floods_takes_all_only_while_it_is_alone(blocks):
    node = Node(blocks)
    for _ in range(1024):
        node.request(40, 500, owner="flood")
    for _ in range(60):
        node.step()
    assert len(node.scheduler.running) == 256 or node.scheduler.pool.available < 8
    other = node.request(20, 5, owner="other")
    assert node.steps_until(lambda: node.generated[other] == 5) == 5


@pytest.mark.parametrize(("blocks", "logits"), [(100_000, 512), (100_000, 64), (600, 512)])
def test_two_busy_keys_get_equal_shares_however_much_each_sends(blocks, logits):
    node = Node(blocks, logits)
    requests = {"a": [node.request(40, 60, owner="a") for _ in range(1500)]}
    for _ in range(40):
        node.step()
    requests["b"] = [node.request(40, 60, owner="b") for _ in range(800)]
    for _ in range(20):
        node.step()
    before = node.generated.copy()
    for _ in range(240):
        node.step()
    a, b = (sum(node.generated[s] - before[s] for s in requests[key]) for key in "ab")
    assert 0.8 < a / b < 1.25


def test_two_keys_whose_long_requests_do_not_both_fit_do_not_preempt_each_other_by_turns():
    node = Node(blocks=100)
    requests = [node.request(700, 800, owner=key) for key in "ab"]
    node.steps_until(lambda: all(node.generated[each] == 800 for each in requests))
    assert node.scheduler.preemptions == 1


def test_a_backlogged_feed_gets_a_quantum_beside_a_reply_and_the_whole_step_alone():
    node = Node()
    feed = node.stream()
    node.append(feed, 100_000)
    node.step()  # it ends where the sinks leave the window
    assert [each.end - each.start for each in node.step()] == [feed.memory.shape.slack]
    chat, quantum = node.request(40, 50), node.scheduler.limits.prefill_quantum
    assert node.steps_until(lambda: node.generated[chat]) == 1
    for _ in range(49):
        assert [each.end - each.start for each in node.step()] == [1, quantum + 2]


@pytest.mark.parametrize("owner", ["flood", "other"])
def test_a_flood_of_replies_takes_turns_so_that_a_streams_steps_stay_short(owner):
    node = Node()
    replies = [node.request(4, owner="flood") for _ in range(256)]
    node.steps_until(lambda: all(node.generated[each] for each in replies))
    voice, before = node.stream(owner), node.generated.copy()
    node.append(voice, 0, generate=True)
    share = node.scheduler.limits.prefill_quantum + 2
    steps = -(-len(replies) // share)
    assert [len(node.step()) for _ in range(steps)] == [1 + share] * steps
    assert node.generated[voice] == steps
    assert all(node.generated[each] > before[each] for each in replies)


def test_one_keys_requests_alone_fill_every_step():
    node = Node()
    node.request(1)
    node.step()
    node.request(5000)
    assert sum(each.end - each.start for each in node.step()) == 512


def test_priority_orders_a_keys_requests_and_takes_nothing_from_another_key():
    node = Node(max_num_seqs=1)
    late, soon, sooner = (node.request(4, 3, "a", priority) for priority in (5, 0, -5))
    other = node.request(4, 6, "b", priority=100)
    order = [node.step()[0].sequence for _ in range(15)]
    assert [each for each in order if each is not other] == [sooner] * 3 + [soon] * 3 + [late] * 3
    assert order[:12].count(other) == 6


def test_the_lowest_priority_is_preempted_first():
    node = Node(blocks=6)
    old_but_low, young = node.request(30, 60, priority=1), node.request(30, 60)
    node.steps_until(lambda: node.scheduler.preemptions)
    assert list(node.scheduler.waiting) == [old_but_low] and young in node.scheduler.running


def test_a_prefix_whose_start_was_erased_is_looked_up_in_linear_time():
    cache, blocks = PrefixCache(1000), 400
    node = Node(prefixes=cache)
    for user, length in (("short", 33), ("long", 16 * blocks + 1)):
        sequence = node.request(length, 1)
        sequence.scope = Scope(user=user)
        node.steps_until(lambda sequence=sequence: node.generated[sequence])
    node.scheduler.erase_prefixes("", "short")
    find, lookups = cache.find, []
    cache.find = lambda key: lookups.append(key) or find(key)
    again = node.request(16 * blocks + 1, 1)
    again.scope = Scope(user="long")
    node.step()
    assert again.cached_tokens == 0 and len(lookups) <= blocks
