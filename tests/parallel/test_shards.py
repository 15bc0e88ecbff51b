"""Every family and number format, sharded over threads, against the whole model.

Threads start in no time, which lets these cases be many. test_ranks.py has real processes.
"""

import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import numpy as np
import pytest

from ringserve.config import EngineConfig
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.ranks.rank import choose_links
from ringserve.execution.rope_table import RopeTable
from ringserve.execution.worker import Checkpoint, Worker
from ringserve.models.sharding import plan_shards
from ringserve.step import Chunk, LogitsRequest, Segment, StateRun, Step
from tests.models.families import CASES, save_tiny
from tests.models.fp8_checkpoints import SHAPE, write_fp8_method
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import random_ids

TOKENS = random_ids(31)
PATIENCE = 60


class Stage:
    def __init__(self, shards):
        self.vocabulary = [shard.vocabulary for shard in shards]
        self.parts = [None] * len(shards)
        self.barrier = threading.Barrier(len(shards), timeout=PATIENCE)
        self.inboxes = [Queue() for _ in shards]


class ThreadLinks:
    def __init__(self, stages, shard):
        self.stage, self.place = stages[shard.stage], shard.tensor_rank
        self.following = stages[(shard.stage + 1) % len(stages)]

    def gather(self, part):
        self.stage.parts[self.place] = np.asarray(part).copy()
        self.stage.barrier.wait()
        parts = list(self.stage.parts)
        self.stage.barrier.wait()
        return parts

    def all_reduce(self, source, target):
        np.asarray(target)[:] = sum(self.gather(source))

    def send(self, source, target):
        self.following.inboxes[self.place].put(np.asarray(source).copy())

    def receive(self, source, target):
        np.asarray(target)[:] = self.stage.inboxes[self.place].get(timeout=PATIENCE)

    def give_logits(self, source, target):
        self.gather(source)

    def gather_logits(self, source, target):
        for run, part in zip(self.stage.vocabulary, self.gather(source), strict=True):
            np.asarray(target)[:, run.start : run.stop] = part[:, : len(run)]


def run(folder, size=1, depth=1, **flags):
    """The tokens' log-probabilities, and what the last token attended to."""
    config = EngineConfig(model=str(folder), threads=1, block_size=32, **flags)
    checkpoint = Checkpoint.open(config)
    groups = checkpoint.model.groups
    shards = plan_shards(checkpoint.model, size, depth)
    stages = [Stage(shards[:size]) for _ in range(depth)]
    segments = [[Segment(array("i", [block]), 0, 30, 0)] for block in range(len(groups))]
    logits_requests = [LogitsRequest(row, None, token, 0) for row, token in enumerate(TOKENS[1:])]
    num_blocks = len(groups) + checkpoint.layout.state_blocks
    state = checkpoint.layout.state and StateRun(array("i", range(1, num_blocks)), 30, 0, 30)

    def rank(number):
        peers = choose_links(ThreadLinks(stages, shards[number]), shards, number)
        worker = Worker(config, checkpoint, shards[number], connect=lambda device: peers)
        worker.allocate(num_blocks)
        step = Step([], [Chunk(TOKENS[:-1], 0, segments, probe=True, state=state)], logits_requests)
        return worker.launch(
            [], prepare_inputs(step, [RopeTable(group.rope) for group in groups], 32)
        )()

    with ThreadPoolExecutor(len(shards)) as threads:
        results = list(threads.map(rank, range(len(shards))))
    attention = np.sum([result.attention[0] for result in results if result.attention], axis=0)
    return np.array([token.logprob for token in results[-size].tokens]), attention


@pytest.mark.parametrize(
    "name",
    [
        "llama-bias-tied",
        "mistral",
        "qwen2-sliding",
        "qwen3",
        "phi3",
        "gemma2",
        "gemma3",
        "deepseek-v3",
        "qwen3.5-moe",
        "lfm2",
    ],
)
def test_each_family(tmp_path, name):
    case, folder = CASES[name], save_tiny(tmp_path, name)
    expected, attended = run(folder)
    layers = case.get("num_hidden_layers", 2)
    for backend in ("cpu", "torch"):
        for size, depth in ((2, 1), (3, 2), (1, layers)):
            scores, attention = run(folder, size, depth, backend=backend)
            assert scores == pytest.approx(expected, abs=2e-4)
            assert attention == pytest.approx(attended, abs=2e-4)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Heads of 64: half of an FP8 block, and two groups of int8."""
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), **SHAPE)


def test_stages_change_no_bit(wide):
    flags = {"quantization": "int8", "kv_cache_dtype": "int8"}
    assert list(run(wide, 1, 2, **flags)[0]) == list(run(wide, **flags)[0])


def test_int8_rounds_as_on_one_rank(wide):
    expected, _ = run(wide, quantization="int8")
    cost_of_int8 = np.abs(expected - run(wide)[0]).mean()
    assert np.median(np.abs(run(wide, 3, quantization="int8")[0] - expected)) < cost_of_int8 / 4


@pytest.mark.parametrize(
    "scheme",
    [
        {"scale_name": "weight_scale"},
        {"scale_name": "weight_scale_inv", "weight_block_size": [128, 128]},
    ],
    ids=["tensor", "block"],
)
def test_fp8_scales_are_cut_with_their_weights(wide, tmp_path, scheme):
    write_fp8_method(wide, tmp_path / "fp8", **scheme)
    expected, _ = run(tmp_path / "fp8")
    for size in (3, 4):
        assert run(tmp_path / "fp8", size)[0] == pytest.approx(expected, abs=2e-4)
