"""What the server sends is what a rank reads."""

import random
import socket
from array import array
from dataclasses import fields, replace

import numpy as np
import pytest

from ringserve.backends.protocol import Batch, GroupBatch
from ringserve.execution.ranks import wire
from ringserve.execution.ranks.channel import MessageKind, RankChannel
from ringserve.step import (
    CopySlots,
    LogitsRequest,
    SamplingMetadata,
    ScoredToken,
    StepResult,
    ZeroBlocks,
)


def carried(arrays):
    near, far = map(RankChannel, socket.socketpair())
    near.send(MessageKind.STEP, arrays)
    near.close()
    kind, arrived = far.receive()
    assert kind == MessageKind.STEP
    with pytest.raises(ConnectionError):
        far.receive()
    far.close()
    return arrived


def numbers(rng, typecode="q", bits=62):
    return array(typecode, [rng.getrandbits(bits) for _ in range(rng.randrange(4))])


def random_sampling(rng):
    def value(default):
        if default is None:
            return rng.choice([None, numbers(rng, rng.choice("Iif"), 20)])
        return rng.randrange(1 << 40) if isinstance(default, int) else rng.random()

    return SamplingMetadata(
        **{field.name: value(field.default) for field in fields(SamplingMetadata)}
    )


def random_batch(rng):
    logits_requests = [
        LogitsRequest(
            row, rng.choice([None, random_sampling(rng)]), row - 1, rng.choice([None, 0, 5])
        )
        for row in range(rng.randrange(5))
    ]
    rope = np.float32([[rng.random() for _ in range(6)] for _ in range(3)])
    groups = [
        GroupBatch(numbers(rng), numbers(rng), numbers(rng), numbers(rng, "i", 31), rope)
        for _ in range(rng.randrange(1, 4))
    ]
    return Batch(array("i", [7, 8, 9]), groups, logits_requests)


def comparable(batch):
    return replace(batch, groups=[replace(g, rope=g.rope.tolist()) for g in batch.groups])


@pytest.mark.parametrize("seed", range(20))
def test_a_step_arrives_whole(seed):
    rng = random.Random(seed)
    edits = [ZeroBlocks(list(numbers(rng))), CopySlots(list(numbers(rng)), list(numbers(rng)))]
    edits, batch = rng.choices(edits, k=rng.randrange(4)), random_batch(rng)
    assert wire.decode_step(carried(wire.encode_edits(edits))) == (edits, None)
    message = wire.encode_edits(edits) + wire.encode_batch(batch, token_ids=True, sampling=True)
    arrived_edits, arrived = wire.decode_step(carried(message))
    assert (arrived_edits, comparable(arrived)) == (edits, comparable(batch))


def test_a_rank_is_not_told_the_tokens_that_it_has_no_use_for():
    batch = replace(
        random_batch(random.Random(0)),
        logits_requests=[LogitsRequest(2, SamplingMetadata(), 77, 1)],
    )
    message = wire.encode_edits([]) + wire.encode_batch(batch, token_ids=False, sampling=False)
    _, arrived = wire.decode_step(carried(message))
    assert (list(arrived.token_ids), arrived.logits_requests) == ([0, 0, 0], [LogitsRequest(2)])


def test_a_result_arrives_whole():
    tokens = [ScoredToken(5, -0.1, 2, [(9, -0.05), (5, -0.1)]), ScoredToken(-1), ScoredToken(0)]
    attention = [array("f", [0.25, 0.75]), array("f")]
    arrived = wire.decode_result(carried(wire.encode_result(tokens, attention)))
    assert arrived == StepResult(tokens, attention)
