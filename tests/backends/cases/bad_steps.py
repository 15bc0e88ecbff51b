"""Native code checks every index of a step, since a wrong one would read another user's cache."""

from array import array

import numpy as np
import pytest

from ringserve.step import LogitsRequest, SamplingMetadata
from tests.backends.cases.sampling import answer, sampler
from tests.backends.cases.scenes import Scene, Sequence
from tests.backends.rig import MAX_TOKENS, plain_step


class BadStepCases:
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"blocks": array("i", [-1, 1, 2])}, "block id lies outside the pool"),
            ({"blocks": array("i", [0, 1, 10**6])}, "slot lies outside the pool"),
            ({"start": -1}, "first index is negative"),
            ({"end": 49}, "more keys than its blocks hold"),
            ({"far": (1 << 62) + 1}, "out of range"),
        ],
    )
    def test_a_bad_segment_is_refused_and_changes_nothing(self, subject, change, message):
        scene = Scene(np.random.default_rng(0), "int8", block_size=16)
        rig, sequence = subject.rig(scene.build, **scene.cache), Sequence(scene, 40)
        sequence.position = 39
        step = scene.step(sequence.chunk(1))
        for name, value in change.items():
            setattr(step.chunks[0].segments[0][0], name, value)
        with pytest.raises(ValueError, match=message):
            rig.run(step, qkv=scene.qkv(1))
        assert not any(rig.backend.read_blocks(sequence.blocks))

    @pytest.mark.parametrize(
        ("bad", "message"),
        [
            (LogitsRequest(1, SamplingMetadata()), "not in the step"),
            (LogitsRequest(0, target=10), "target in the vocabulary"),
            (
                LogitsRequest(
                    0, SamplingMetadata(bias_ids=array("i", [10]), bias_values=array("f", [1]))
                ),
                "outside",
            ),
            (LogitsRequest(0, SamplingMetadata(seen_ids=array("i", [1]))), "differ in length"),
        ],
    )
    def test_a_bad_logits_request_is_refused(self, subject, bad, message):
        rig, logits = subject.rig(sampler(10)), np.eye(1, 10, 7, np.float32)
        with pytest.raises(ValueError, match=message):
            answer(rig, logits, [bad])
        assert answer(rig, logits, [LogitsRequest(0, SamplingMetadata())])[0].token_id == 7

    @pytest.mark.parametrize("tokens", [[5], [-1], [0] * (MAX_TOKENS + 1)])
    def test_bad_tokens_are_refused(self, subject, tokens):
        def build(backend):
            table = backend.load_linear([np.ones((5, 8), np.float32)])
            return lambda ops, rig: rig.tap(ops, "x", ops.embed(table, 1))

        with pytest.raises(ValueError, match=r"outside the vocabulary|too many tokens"):
            subject.rig(build).run(plain_step(tokens))

    def test_edits_outside_the_pool_are_refused(self, subject):
        backend = subject.rig(sampler(10), num_blocks=3).backend
        with pytest.raises(ValueError, match="outside the pool"):
            backend.zero_blocks([3])
        with pytest.raises(ValueError, match="outside the pool"):
            backend.copy_slots([0], [48])
