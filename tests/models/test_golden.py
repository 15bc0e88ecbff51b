"""The server against log-probabilities that an independent implementation computed."""

import json
import math

import httpx
import numpy as np
import pytest

from tests.support.checkpoints import SMOL, shared_file
from tests.support.server import serve

POOL = ("--kv-cache-memory-bytes", "400M", "--max-model-len", 512)


@pytest.fixture(scope="module")
def golden():
    golden = json.loads(shared_file("ring-golden.json").read_text())
    assert golden["model"] == SMOL
    return golden


def run_cases(server, golden):
    """Yield the server's log-probabilities and the expected ones, the longest case last."""
    for case in sorted(golden["cases"], key=lambda case: case["tokens"]):
        body = {
            "model": SMOL,
            "prompt": golden["token_ids"][: case["tokens"]],
            "window": case["window"],
            "attention_sinks": case["attention_sinks"],
            "max_tokens": 0,
            "echo": True,
            "logprobs": 0,
        }
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=None)
        (choice,) = reply.raise_for_status().json()["choices"]
        ours, expected = choice["logprobs"]["token_logprobs"][1:], np.array(case["logprobs"])
        errors = ours - expected
        print(
            f"{case['attention_sinks']}+{case['window']}: largest error {abs(errors).max():.2g}, "
            f"mean {abs(errors).mean():.2g}, perplexity {math.expm1(-errors.mean()):+.2%}"
        )
        yield np.array(ours), expected


def test_torch_in_float32(golden):
    """On one thread, since OpenMP's barriers crawl while other tests hold the cores."""
    with serve("--backend", "torch", "--dtype", "float32", "--threads", 1, *POOL) as server:
        for ours, expected in run_cases(server, golden):
            assert np.abs(ours - expected).max() < 0.002


def test_cpu_in_bfloat16(golden):
    with serve("--backend", "cpu", "--dtype", "bfloat16", *POOL) as server:
        for ours, expected in run_cases(server, golden):
            assert np.abs(ours - expected).mean() < 0.025


def test_cpu_in_int8(golden, server):
    for ours, expected in run_cases(server, golden):
        assert np.abs(ours - expected).mean() < 0.09
    assert math.exp(expected.mean() - ours.mean()) == pytest.approx(1, abs=0.015)
