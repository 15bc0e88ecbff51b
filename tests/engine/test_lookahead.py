"""Drafts, pipelines and overlapped steps change when work is done, and never what comes of it."""

import dataclasses
import random
import threading
from array import array
from collections import deque

import pytest

from ringserve.core import engine_core
from ringserve.core.speculation import Drafter, Speculation
from ringserve.errors import StartupError
from ringserve.execution.runner import Runner
from ringserve.request import SamplingParams, StructuredOutputsParams
from tests.support.engines import Driver, greedy, pool_bytes, random_ids, running, submit
from tests.support.server import wait_until

NGRAM = {"method": "ngram", "num_speculative_tokens": 16, "prompt_lookup_min": 1}
FEW = {10: 100, 11: 100, 12: 99.5}  # a bias that makes the output repeat itself, but not always


class LateRunner:
    """Runs each step only when it is collected, as a pipeline or a GPU might."""

    def __init__(self, runner, depth, overlaps):
        self.runner, self.depth, self.overlaps = runner, depth, overlaps
        self.steps, self.results, self.drawn = deque(), deque(), []
        self.most_in_flight = self.placeholders = 0

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def submit(self, step):
        for chunk in step.chunks:  # a real runner has copied the block tables by now
            for segment in (segment for group in chunk.segments for segment in group):
                segment.blocks = segment.blocks[:]
        self.steps.append(step)
        self.most_in_flight = max(self.most_in_flight, len(self.steps) + len(self.results))

    def collect(self):
        if not self.results:
            self.run_oldest()
        return self.results.popleft()

    def execute(self, step):
        while self.steps:
            self.run_oldest()
        return self.runner.execute(step)

    def run_oldest(self):
        step = self.steps.popleft()
        for chunk in step.chunks:
            self.placeholders += chunk.token_ids[0] < 0
            chunk.token_ids = array("i", [self.drawn[~t] if t < 0 else t for t in chunk.token_ids])
        self.results.append(self.runner.execute(step))
        self.drawn = [max(0, token.token_id) for token in self.results[-1].tokens]


class CountingRunner(Runner):
    """The cpu backend's own queue, on two threads."""

    most_in_flight = placeholders = 0

    def __init__(self, config):
        super().__init__(dataclasses.replace(config, threads=2))
        self.steps = self._in_flight
        assert self.overlaps

    def submit(self, step):
        self.placeholders += sum(chunk.token_ids[0] < 0 for chunk in step.chunks)
        super().submit(step)
        self.most_in_flight = max(self.most_in_flight, len(self.steps))


MODES = {
    "drafts": (1, False, NGRAM),
    "pipeline": (3, False, None),
    "pipeline with drafts": (2, False, NGRAM),
    "overlap": (1, True, None),
    "queue": (1, True, None),
    "queue with drafts": (1, True, NGRAM),
}


def take_turns(monkeypatch):
    """All sequences go from drafts to running ahead, then do that with drafts at hand."""
    steps, submit_step, draft = [], CountingRunner.submit, Drafter.draft

    def phase():
        return len(steps) // 3 % 3

    def counted(runner, step):
        steps.append(None)
        submit_step(runner, step)

    monkeypatch.setattr(CountingRunner, "submit", counted)
    monkeypatch.setattr(Drafter, "pays", property(lambda _: phase() == 0))
    monkeypatch.setattr(Drafter, "draft", lambda self, most: draft(self, most * (phase() != 1)))


@pytest.fixture(params=MODES)
def flags(request, monkeypatch):
    """The mode's flags. Engines made with them get its runner; others get a plain one."""
    depth, overlaps, speculation = MODES[request.param]

    def create(config):
        if config.seed != 1:
            return Runner(config)
        if request.param.startswith("queue"):
            return CountingRunner(config)
        return LateRunner(Runner(config), depth, overlaps)

    monkeypatch.setattr(engine_core, "Runner", create)
    if overlaps and speculation:
        take_turns(monkeypatch)
    return {"seed": 1, "speculative_config": speculation}


def check_that_the_mode_was_used(engine):
    stats, runner = engine.stats(), engine.runner
    if engine.config.speculative_config:
        assert 0 < stats.drafted_tokens_kept < stats.drafted_tokens
    assert runner.most_in_flight == runner.depth + runner.overlaps
    assert bool(runner.placeholders) == runner.overlaps
    wait_until(lambda: not engine.stats().used_blocks and not runner.steps)
    wait_until(lambda: not any(pool_bytes(engine)))


def random_params(rng):
    choices = [
        {},
        {"window": 12},
        {"n": 2},
        {"prompt_logprobs": 1},
        {"frequency_penalty": 0.05, "repetition_penalty": 1.001},
        {"stop_token_ids": [12], "min_tokens": 2},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|abc){5,30}")},
    ]
    return SamplingParams(
        temperature=rng.choice([0, 0.2]),
        seed=rng.randrange(100),
        max_tokens=rng.randrange(2, 70),
        logit_bias=FEW,
        logprobs=1,
        ignore_eos=True,
        **rng.choice(choices),
    )


def answers(engine, cases):
    results = []
    for generation in [submit(engine, *case) for case in cases]:
        deltas = sorted(generation, key=lambda delta: delta.index)
        scores = [score for delta in deltas for score in delta.prompt_scores]
        tokens = [(d.index, d.tokens, d.text, d.finish_reason) for d in deltas if d.tokens]
        results.append((scores, tokens, deltas[-1].evicted_tokens))
    return results


def test_requests_get_the_same_bits_under_pressure(tiny_model, flags):
    rng = random.Random(0)
    cases = [(random_ids(rng.randrange(1, 50), seed), random_params(rng)) for seed in range(40)]
    with running(tiny_model) as engine:
        expected = answers(engine, cases)
        pool = 30 * engine.layout.block_bytes
    tight = {"kv_cache_memory_bytes": pool, "max_model_len": 128, "max_num_batched_tokens": 24}
    with running(tiny_model, enable_prefix_caching=True, **tight, **flags) as engine:
        assert answers(engine, cases) == expected
        assert engine.stats().preemptions
        engine.erase_prefixes("").result()
        check_that_the_mode_was_used(engine)


def converse(engine, seed, transcripts):
    rng = random.Random(seed)
    options = [{"window": 1}, {"window": 32}, {"window": 128, "archive": 32}][seed]
    replies = transcripts[seed] = []
    with Driver(engine, **options) as stream:
        for turn in range(2):
            replies.append(stream.score(random_ids(9, turn), pin=turn == 1))
            params = greedy(300, logit_bias=FEW, logprobs=1, temperature=0.2, seed=turn)
            replies += stream.generate(params)
            replies.append(stream.do("rewind", keep_tokens=rng.choice([44, 290])))
            stops = greedy(60, logit_bias=FEW, temperature=0.5, seed=turn, stop_token_ids=[12])
            replies += stream.generate(stops, question="?") + stream.generate(stops)


def transcripts_of(engine):
    transcripts = {}
    threads = [threading.Thread(target=converse, args=(engine, n, transcripts)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return transcripts


def test_streams_get_the_same_bits_through_asks_and_the_longest_rewind(tiny_model, flags):
    with running(tiny_model) as engine:
        expected = transcripts_of(engine)
    assert all(replies[-1]["type"] == "done" for replies in expected.values())
    with running(tiny_model, **flags) as engine:
        assert transcripts_of(engine) == expected
        check_that_the_mode_was_used(engine)


def test_a_cancel_keeps_exactly_the_tokens_that_were_sent(tiny_model, flags):
    with running(tiny_model, **flags) as engine:
        for turn in range(10):
            with Driver(engine, window=16) as stream, Driver(engine, window=16) as twin:
                stream.do("append", token_ids=[5, 6])
                target = stream.send("generate", params=greedy(None, logit_bias=FEW))
                heard = [stream.replies.get(timeout=300) for _ in range(3 * turn + 1)]
                stream.stream.cancel(target)
                heard += stream.until(target)[:-1]
                twin.do("append", token_ids=[5, 6, *(reply["token_id"] for reply in heard)])
                assert stream.score([7, 8, 9]) == twin.score([7, 8, 9])


def drafter(history, text):
    guesses = Drafter(Speculation(5, 2, 4), history)
    for token in text:
        guesses.accept(token)
    return guesses


def test_a_draft_follows_the_longest_and_latest_match_and_repeats_at_the_end():
    cycle = [1, 2, 3] * 20
    assert list(drafter([], cycle).draft(9)) == [1, 2, 3, 1, 2]
    assert list(drafter([], cycle).draft(2)) == [1, 2]
    assert drafter([1, 2, 3, 4, 1, 2, 3, 5, 9, 2, 3, 6, 1, 2], [3]).draft(9)[0] == 5
    assert not drafter([], [1, 2, 3, 4]).draft(9)


def test_nothing_is_drafted_where_guesses_have_been_wrong():
    rng = random.Random(0)
    assert not drafter([], [rng.randrange(20) for _ in range(5000)]).draft(9)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle", "num_speculative_tokens": 3}, "has two methods"),
        (NGRAM | {"model": "a/draft"}, "has two methods"),
        ({"method": "ngram"}, "num_speculative_tokens must be a whole number from 1 to 16"),
        (NGRAM | {"num_speculative_tokens": "5"}, "num_speculative_tokens"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        (NGRAM | {"tree": True}, "does not support tree"),
    ],
)
def test_a_bad_speculative_config_is_refused_by_name(tiny_model, config, message):
    with pytest.raises(StartupError, match=message), running(tiny_model, speculative_config=config):
        pass


def test_drafts_give_way_to_running_ahead_only_while_they_gain_nothing():
    rng = random.Random(0)
    noise, cycle = [rng.randrange(20) for _ in range(200)], [1, 2, 3] * 10
    assert drafter([], []).pays
    assert not drafter([], cycle + noise).pays
    assert drafter([], noise + cycle).pays
