import pytest

from ringserve.scheduling.pacing import FEWEST_TOKENS, Pacer
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from tests.support.ledger import layout

TARGET = 0.05


class Machine:
    """A scheduler whose steps take 5 ms and a set time for each token."""

    def __init__(self):
        limits = Limits(max_num_seqs=8, max_tokens=512, max_logits_requests=8, reservable_blocks=0)
        self.scheduler = Scheduler(BlockPool(100_000), limits)
        self.pacer = Pacer(self.scheduler.budget, TARGET)

    def add(self, tokens):
        sequence = Sequence(BlockTable(self.scheduler.pool, layout()), [1] * tokens, samples=True)
        self.scheduler.add(sequence)
        return sequence

    def step(self, cost):
        batch = self.scheduler.schedule()
        tokens = sum(scheduled.end - scheduled.start for scheduled in batch)
        self.pacer.observe(batch, 0.005 + cost * tokens)
        self.scheduler.commit(batch, ())
        for scheduled in batch:
            scheduled.sequence.extend([1] * scheduled.samples)
        return tokens


@pytest.mark.parametrize("cost", [0.0003, 0.001, 0.004])
def test_steps_settle_just_under_the_target_and_follow_a_change_of_speed(cost):
    machine = Machine()
    decoder = machine.add(1)
    machine.add(100_000)
    times = [0.005 + cost * machine.step(cost) for _ in range(12)]
    assert max(times) <= TARGET
    assert times[-1] >= 0.8 * TARGET
    times = [0.005 + 2 * cost * machine.step(2 * cost) for _ in range(6)]
    assert max(times[2:]) <= TARGET
    assert decoder.num_computed == 18


def test_prompts_go_on_when_decoding_alone_misses_the_target():
    machine = Machine()
    machine.add(1)
    machine.add(1000)
    assert [machine.step(1.0) for _ in range(5)] == [1 + FEWEST_TOKENS] * 5


def test_a_prompt_has_the_whole_budget_when_nothing_decodes():
    machine = Machine()
    machine.add(2000)
    assert [machine.step(1.0) for _ in range(3)] == [512] * 3
