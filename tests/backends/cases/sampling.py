"""Draws and scores."""

from array import array

import numpy as np
import pytest

from ringserve.step import LogitsRequest, SamplingMetadata
from tests.backends.rig import normal, pick, plain_step


def sampler(vocab_size, soft_cap=None):
    def forward(ops, rig):
        ops.sample(ops.select_rows(rig.feed(ops, "logits", vocab_size)), soft_cap)

    return lambda _: forward


def answer(rig, logits, logits_requests):
    rig.run(plain_step([0] * len(logits), logits_requests), logits=logits)
    return rig.result.tokens


def random_sampling(rng, vocab_size):
    sampling = SamplingMetadata(
        temperature=pick(rng, 0.0, 0.3, 1.0, 1.7),
        min_p=pick(rng, 0.0, 0.0, 0.1),
        top_k=pick(rng, 0, 0, 1, 5, 50, vocab_size + 1),
        top_p=pick(rng, 1.0, 1.0, 0.9, 0.3, 1e-6),
        uniform=rng.random(),
    )
    if rng.random() < 0.3:
        words = rng.integers(1 << 32, size=-(-vocab_size // 32)) | 1
        sampling.allowed = array("I", words.tolist())
    if rng.random() < 0.3:
        sampling.bias_ids = array("i", [*rng.integers(1, vocab_size, size=3).tolist()] * 2)
        sampling.bias_values = array("f", [4, -np.inf, 1, 2, 0, -3])
    if rng.random() < 0.3:
        sampling.seen_ids = array("i", rng.permutation(vocab_size)[:30].tolist())
        sampling.seen_counts = array("i", rng.integers(3, size=len(sampling.seen_ids)).tolist())
        sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty = (
            1.25,
            0.5,
            0.25,
        )
    return sampling


class SamplingCases:
    @pytest.mark.parametrize("soft_cap", [None, 30.0])
    def test_draws_and_scores(self, subject, soft_cap):
        for rng in subject.generators():
            vocab_size = pick(rng, 5, 64, 1000, 4099)
            logits = normal(rng, 24, vocab_size, scale=3)  # of 8 bits each, so many tie
            logits_requests = [
                LogitsRequest(
                    row, random_sampling(rng, vocab_size), logprobs=pick(rng, None, 0, 3, 20)
                )
                if row % 4
                else LogitsRequest(
                    row, target=int(rng.integers(vocab_size)), logprobs=pick(rng, 0, 3)
                )
                for row in range(len(logits))
            ]
            rigs = subject.beside_reference(sampler(vocab_size, soft_cap))
            answers = (answer(rig, logits, logits_requests) for rig in rigs)
            for actual, expected in zip(*answers, strict=True):
                assert (actual.token_id, actual.rank) == (expected.token_id, expected.rank)
                assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
                assert [token for token, _ in actual.top] == [token for token, _ in expected.top]
                assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)

    def test_the_ends_of_the_unit_interval_pick_tokens_that_are_kept(self, subject):
        logits = np.tile(np.float32([0, 9, 0, 9, 9, 0]), (2, 1))
        draws = [SamplingMetadata(temperature=1, top_k=2, uniform=u) for u in (0, 1 - 2**-53)]
        logits_requests = [LogitsRequest(row, sampling) for row, sampling in enumerate(draws)]
        tokens = answer(subject.rig(sampler(6)), logits, logits_requests)
        assert [token.token_id for token in tokens] == [1, 4]

    def test_a_row_with_nothing_to_choose_fails_alone(self, subject):
        logits = np.tile(np.arange(40, dtype=np.float32), (4, 1))
        logits[0, 3], logits[1, 39] = np.nan, np.inf
        draws = [
            SamplingMetadata(),
            SamplingMetadata(temperature=1),
            SamplingMetadata(allowed=array("I", [0, 0])),
            SamplingMetadata(),
        ]
        logits_requests = [LogitsRequest(row, sampling) for row, sampling in enumerate(draws)]
        tokens = answer(subject.rig(sampler(40)), logits, logits_requests)
        assert [token.token_id for token in tokens] == [-1, -1, -1, 39]
