"""Top-k and top-p over rows that are long enough for the cpu backend's shortcuts."""

import numpy as np
import pytest

from ringserve.step import LogitsRequest, SamplingMetadata
from tests.backends.cases.sampling import answer, sampler
from tests.backends.rig import pick
from tests.backends.test_cpu_operators import subject  # noqa: F401

VOCAB_SIZE = 40_003


def random_row(rng):
    logits = rng.standard_normal(VOCAB_SIZE) * pick(rng, 0, 0.1, 1, 4)
    logits[rng.integers(VOCAB_SIZE, size=30)] += pick(rng, 0, 12)  # as a trained model's are
    return pick(rng, logits, logits.round(1)).astype(np.float32)


def kept_weights(logits, sampling):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    if sampling.top_k:
        weights[logits < np.sort(logits)[-sampling.top_k]] = 0
    descending = np.sort(weights)[::-1]
    last = np.searchsorted(descending.cumsum(), sampling.top_p * descending.sum())
    return np.where(weights >= descending[min(last, VOCAB_SIZE - 1)], weights, 0)


def test_the_token_is_the_one_that_sorting_gives(subject):  # noqa: F811
    rig = subject.rig(sampler(VOCAB_SIZE))
    for rng in subject.generators():
        logits = np.stack([random_row(rng) for _ in range(24)])
        draws = [
            SamplingMetadata(
                temperature=pick(rng, 0.5, 1.0),
                top_k=pick(rng, 0, 0, 1, 50, 400, 30_000),
                top_p=pick(rng, 1.0, 0.9, 0.3),
                uniform=rng.random(),
            )
            for _ in logits
        ]
        tokens = answer(rig, logits, [LogitsRequest(*each) for each in enumerate(draws)])
        for row, sampling, token in zip(logits, draws, tokens, strict=True):
            weights = kept_weights(row, sampling)
            shares = weights / weights.sum()
            middle = shares[: token.token_id].sum() + shares[token.token_id] / 2
            # Sums in float32 may keep one token more or fewer, which moves the draw by that much.
            assert weights[token.token_id] > 0
            assert middle == pytest.approx(sampling.uniform, abs=shares[token.token_id] / 2 + 1e-4)
