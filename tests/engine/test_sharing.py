"""What the front end shares among keys and readers: queue places, and memory for unread output."""

import tracemalloc

import pytest

from ringserve.errors import OverloadedError, RequestError
from ringserve.frontend import output_queue
from ringserve.request import StructuredOutputsParams
from tests.support.engines import Driver, between_steps, greedy, running, scored, submit
from tests.support.server import wait_until

ENDLESS = greedy(1 << 40, window=8)


def wait_for_pause(engine):
    wait_until(lambda: engine.core.silent_since is None)


def test_a_key_that_fills_the_queue_leaves_another_its_share(tiny_model):
    with running(tiny_model, max_num_queued_reqs=4) as engine:
        for owner, accepted in (("flood", 4), ("second", 2), ("third", 2), ("past twice it", 0)):
            for _ in range(accepted):
                submit(engine, [5], ENDLESS, owner=owner)
            with pytest.raises(OverloadedError, match="--max-num-queued-reqs"):
                submit(engine, [5], ENDLESS, owner=owner)


def test_priority_needs_its_policy_and_then_orders_requests(tiny_model):
    with running(tiny_model) as engine, pytest.raises(RequestError, match="--scheduling-policy"):
        submit(engine, [5], greedy(1), priority=1)
    with running(tiny_model, scheduling_policy="priority", max_num_seqs=1) as engine:
        queue = engine.new_queue()

        def send():
            for priority in (3, -1, 2):
                submit(engine, [5], greedy(2), queue, priority=priority)

        between_steps(engine, send)
        assert [delta.request for delta in queue] == [1, 1, 2, 2, 0, 0]


def test_unread_log_probabilities_are_bounded_in_bytes_for_each_and_for_all(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(output_queue, "MAX_TOTAL_UNREAD_BYTES", total := 2 << 20)
    params = greedy(1 << 40, window=8, logprobs=20)
    with running(tiny_model) as engine:
        tracemalloc.start()
        try:
            queues = [submit(engine, [5], params)]
            wait_for_pause(engine)
            assert tracemalloc.get_traced_memory()[0] < 1.1 * output_queue.MAX_UNREAD_BYTES
            queues += [submit(engine, [5], params) for _ in range(20)]
            wait_for_pause(engine)
            assert (
                tracemalloc.get_traced_memory()[0] < total + 20 * 2 * output_queue.MIN_UNREAD_BYTES
            )
        finally:
            tracemalloc.stop()
        assert len(scored(submit(engine, [5], greedy(300, logprobs=20)))) == 300
        for queue in queues:
            queue.cancel()
        assert engine.unread.total == 0


@pytest.mark.parametrize(
    "odd", [{"frequency_penalty": 0.5}, {"structured_outputs": StructuredOutputsParams(regex="a+")}]
)
def test_one_grammar_or_penalty_leaves_the_others_steps_overlapped(tiny_model, odd):
    params = greedy(40, logit_bias={2: -100}, **odd)
    with running(tiny_model, threads=2) as engine:
        alone = scored(submit(engine, [5], params))
        steps, launch = [], engine.runner.submit

        def record(step):
            steps.append([chunk.token_ids[0] < 0 for chunk in step.chunks])
            launch(step)

        others = [submit(engine, [6], ENDLESS) for _ in range(3)]
        engine.runner.submit = record
        assert scored(submit(engine, [5], params)) == alone
        for queue in others:
            queue.cancel()
    beside = [step for step in steps if len(step) == 4]
    assert len(beside) == 40 and all(sum(step) == 3 for step in beside[2:])


def test_a_stream_that_has_failed_can_be_closed(tiny_model):
    with running(tiny_model) as engine, Driver(engine) as stream:
        (state,) = engine.client.core._streams.values()
        state.update = lambda *_: 1 / 0
        assert stream.do("append", token_ids=[5, 6])["code"] == "engine_error"
        assert stream.do("append", token_ids=[7])["code"] == "engine_error"
    assert engine.streams.taken == 0
