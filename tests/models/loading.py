"""A checkpoint on a runner, without an engine around it."""

import json
from array import array

import pytest

from ringserve.config import EngineConfig
from ringserve.errors import StartupError
from ringserve.execution.runner import Runner
from ringserve.step import Chunk, LogitsRequest, Segment, StateRun, Step


def load(folder, **flags):
    return Runner(EngineConfig(model=str(folder), threads=1, **flags))


def scores(runner):
    groups = len(runner.layout.group_windows)
    blocks = range(groups, groups + runner.layout.state_blocks)
    runner.allocate(blocks.stop)
    state = StateRun(array("i", blocks), 4, 0, 4) if blocks else None
    segments = [[Segment(array("i", [group]), 0, 4, 0)] for group in range(groups)]
    logits_requests = [LogitsRequest(row, target=9, logprobs=0) for row in range(4)]
    result = runner.execute(
        Step([], [Chunk([5, 6, 7, 8], 0, segments, state=state)], logits_requests)
    )
    return [token.logprob for token in result.tokens]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **flags):
    with pytest.raises(StartupError) as caught:
        load(folder, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(folder), "FOLDER")
