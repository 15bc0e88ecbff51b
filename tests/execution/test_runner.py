import gc
import os
from array import array

import pytest

from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.step import (
    Chunk,
    CopySlots,
    LogitsRequest,
    SamplingMetadata,
    Segment,
    Step,
    StepResult,
    ZeroBlocks,
)
from tests.support.naive import load_reference
from tests.support.server import wait_until

TOKENS = [40, 41, 300, 7, 99, 123]


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    return request.param


def start(model, backend, **flags):
    runner = Runner(EngineConfig(model=str(model), backend=backend, **{"threads": 1} | flags))
    runner.allocate(4)
    return runner


def chunk(tokens, position, block, probe=False):
    segment = Segment(array("i", [block]), 0, position + len(tokens), position)
    return Chunk(tokens, position, [[segment]], probe=probe)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_edits_come_first_and_in_order(tiny_model, backend, cache):
    runner = start(tiny_model, backend, kv_cache_dtype=cache)
    blank = bytes(runner.layout.block_bytes)
    assert runner.execute(Step(chunks=[chunk(TOKENS, 0, 1)])) == StepResult()
    written = runner.read_blocks([1])
    assert written != blank
    last = [LogitsRequest(0, target=5, logprobs=2)]
    expected = runner.execute(Step([], [chunk(TOKENS[-1:], 5, 1)], last))

    move = [CopySlots(list(range(16, 21)), list(range(48, 53))), ZeroBlocks([1])]
    (moved,) = runner.execute(Step(move, [chunk(TOKENS[-1:], 5, 3)], last)).tokens
    assert moved == expected.tokens[0]
    assert runner.read_blocks([0, 1, 2]) == 3 * blank
    assert runner.execute(Step([ZeroBlocks([3])])) == StepResult()
    assert runner.read_blocks([3]) == blank


def test_scores_and_probes_are_those_of_transformers(tiny_model, backend):
    import torch

    with torch.no_grad():
        output = load_reference(tiny_model)(torch.tensor([TOKENS]), output_attentions=True)
    top = output.logits[0, -1].log_softmax(0).topk(3)
    drawn = sum(layer[0, :, -1].sum(0) for layer in output.attentions)

    chunks = [chunk(TOKENS[:2], 0, 0), chunk(TOKENS[2:], 2, 0, probe=True)]
    result = start(tiny_model, backend).execute(
        Step([], chunks, [LogitsRequest(5, SamplingMetadata(), logprobs=3)])
    )
    (token,), (probe,) = result.tokens, result.attention
    assert (token.token_id, token.rank) == (top.indices[0], 1)
    assert dict(token.top) == pytest.approx(
        dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=1e-4
    )
    assert list(probe) == pytest.approx(drawn.tolist(), abs=1e-4)


def test_logits_requests_fit_the_token_budget(tiny_model):
    assert start(tiny_model, "cpu", max_num_batched_tokens=20).max_logits_requests == 20


def test_queued_steps_carry_their_tokens_past_scores_and_a_wipe(tiny_model):
    plain, queued = start(tiny_model, "cpu"), start(tiny_model, "cpu", threads=2)
    assert queued.overlaps and not plain.overlaps
    logits_requests = [
        LogitsRequest(2, target=5, logprobs=3),
        LogitsRequest(5, SamplingMetadata(), logprobs=1),
    ]
    first = Step([], [chunk(TOKENS, 0, 1)], logits_requests)

    def second(token_id):
        return Step(
            [], [chunk([token_id], 6, 1)], [LogitsRequest(0, SamplingMetadata(), logprobs=2)]
        )

    expected = [plain.execute(first)]
    expected.append(plain.execute(second(expected[0].tokens[1].token_id)))
    queued.submit(first)
    queued.wipe_scratch()
    queued.submit(second(~1))
    assert queued.read_blocks([1]) == plain.read_blocks([1])
    assert [queued.collect(), queued.collect()] == expected


@pytest.mark.parametrize("token_id", [~0, 1 << 30])
def test_a_queued_step_fails_alone(tiny_model, token_id):
    runner = start(tiny_model, "cpu", threads=2)
    good = Step([], [chunk(TOKENS, 0, 1)], [LogitsRequest(5, SamplingMetadata(), logprobs=1)])
    expected = runner.execute(good)
    runner.submit(Step([], [chunk([token_id], 0, 2)]))
    runner.submit(good)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        runner.collect()
    assert runner.collect() == expected


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="lists threads through /proc")
def test_a_runner_dropped_with_steps_queued_ends_its_thread(tiny_model):
    def threads():
        return set(os.listdir("/proc/self/task"))

    start(tiny_model, "cpu")  # libraries start their own threads here
    before = threads()
    runner = start(tiny_model, "cpu", threads=2)
    workers = threads() - before
    for _ in range(2):
        runner.submit(Step([], [chunk(TOKENS, 0, 1)], [LogitsRequest(5, SamplingMetadata())]))
    del runner
    gc.collect()
    assert workers
    wait_until(lambda: not workers & threads(), timeout=10)
