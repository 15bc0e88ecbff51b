"""The real server on a GPU, with its hardening. These need the CPU extension to be built."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.backends.cuda.subjects import ON_GPU

if not ON_GPU:
    pytest.skip("the interpreter would take hours", allow_module_level=True)
for package in ("transformers", "fastapi", "ringserve.backends.cpu._native"):
    pytest.importorskip(package)

from ringserve.client import connect  # noqa: E402
from tests.support.checkpoints import tiny_checkpoint  # noqa: E402
from tests.support.engines import random_ids  # noqa: E402
from tests.support.server import serve  # noqa: E402

SMALL = ["--max-num-seqs", "4", "--max-model-len", "2048", "--kv-cache-memory-bytes", "64M"]
RING = {"window": 300, "attention_sinks": 4, "format": "raw"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has Llama's heads, so every fast path applies."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1536, "num_attention_heads": 8}
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), **sizes)


@pytest.mark.parametrize(
    "flags, mean_error",
    [
        ("--dtype float32", 1e-4),
        ("--dtype bfloat16", 0.03),
        ("--dtype bfloat16 --enforce-eager", 0.03),
        ("--dtype bfloat16 --quantization fp8", 0.3),
        ("--dtype bfloat16 --distributed-executor-backend mp", 0.03),
    ],
)
def test_a_stream_past_its_wrap_has_the_cpu_backends_logprobs(model, flags, mean_error):
    """The GPU prefills and then decodes, and the CPU scores the same tokens.

    On the CPU, the torch backend has mean errors of 4e-6, 0.012 and, in FP8, 0.14.
    """
    flags, prompt = [*SMALL, *flags.split()], random_ids(700)
    with serve(*flags, "--backend", "cuda", model=model) as server:
        with connect(server.ws_url, **RING) as stream:
            prefilled = stream.append(token_ids=prompt, logprobs=True).logprobs[1:]
            reply = stream.generate(max_tokens=700, seed=1, ignore_eos=True, logprobs=0).tokens
        assert "on cuda (" in server.log() and "SELF-CHECK" not in server.log()
    with (
        serve(*flags, "--backend", "cpu", model=model) as server,
        connect(server.ws_url, **RING) as stream,
    ):
        ids = prompt + [token.token_id for token in reply]
        expected = stream.append(token_ids=ids, logprobs=True).logprobs[1:]
    errors = abs(np.array(prefilled + [token.logprob for token in reply]) - expected)
    for phase, part in zip(("prefill", "decode"), np.split(errors, [len(prefilled)]), strict=True):
        print(f"{phase}: a mean error of {part.mean():.2g}, and at most {part.max():.2g}")
        assert part.mean() < mean_error and part.max() < 10 * mean_error


def test_the_host_keeps_nothing_that_users_sent(model):
    command = [sys.executable, "-m", "ringserve", "verify", model, "--json", "--backend", "cuda"]
    done = subprocess.run([*command, *SMALL, "--dtype", "bfloat16"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on cuda (" in json.loads(done.stdout)["server"][0]
