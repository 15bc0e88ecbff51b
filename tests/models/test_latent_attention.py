"""Latent attention's cache, its number formats, and what a stream promises on it."""

import functools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ringserve import SamplingParams
from ringserve.backends.protocol import QuantizedMatrix
from ringserve.cli.main import main
from ringserve.models.config import read_model_config
from ringserve.models.quantized import widen
from ringserve.models.weights import SafetensorsWeights
from tests.models.families import save_tiny
from tests.models.loading import edit, load, refusal
from tests.support.naive import transformers_logprobs
from tests.support.scoring import random_tokens, score, small_llm

TOKENS = random_tokens(90)
RING = {"format": "raw", "window": 24, "attention_sinks": 4}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


def appended(stream, token_ids):
    return stream.append(token_ids=token_ids, logprobs=True).logprobs


@pytest.mark.parametrize(("dtype", "head_bytes"), [("bfloat16", 80), ("fp8", 40), ("int8", 48)])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_token_caches_one_latent_and_one_key_in_each_layer(case, backend, dtype, head_bytes):
    """The latent has 32 numbers and the key 8. Four expanded heads would have 192."""
    runner = load(case("sarvam-mla"), backend=backend, kv_cache_dtype=dtype)
    runner.allocate(2)
    assert len(runner.read_blocks([1])) == runner.layout.block_bytes == 16 * 3 * head_bytes


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "sarvam-mla"])
def test_token_by_token(case, name, backend):
    with small_llm(case(name), backend=backend) as llm, llm.stream(format="raw") as stream:
        scores = [appended(stream, [token])[0] for token in TOKENS[:20]]
    assert scores[1:] == pytest.approx(transformers_logprobs(case(name), TOKENS[:20]), abs=1e-4)


def median_error(folder, **flags):
    """The median, because rounding flips some tokens' experts."""
    with small_llm(folder, **flags) as llm:
        return np.median(abs(np.array(score(llm, TOKENS)) - transformers_logprobs(folder, TOKENS)))


def test_bfloat16_stays_close(case):
    assert 1e-5 < median_error(case("sarvam-mla"), dtype="bfloat16") < 0.03


@pytest.mark.parametrize(("name", "bound"), [("sarvam-mla", 0.1), ("deepseek-v3", 0.05)])
def test_int8_stays_near_the_reference_backend(case, name, bound):
    """Each kernel set rounds activations in its own way, and AVX2 most coarsely."""
    int8 = {"quantization": "int8", "kv_cache_dtype": "int8"}
    reference = median_error(case(name), backend="torch", **int8)
    assert reference < bound
    assert 1e-5 < median_error(case(name), backend="cpu", **int8) < 2 * reference


@pytest.mark.parametrize(("scheme", "backend"), [("fp8", "cpu"), ("int4", "torch")])
def test_a_quantised_checkpoint_equals_transformers_on_its_weights(
    case, tmp_path, monkeypatch, scheme, backend
):
    """These backends leave float32 activations as they are, so the comparison can be tight."""
    monkeypatch.setattr("ringserve.models.tensor_names._KEPT_IN_FLOATS", ())  # as other tools do
    folder, target = case("deepseek-v3"), tmp_path / "quantised"
    assert main(["quantize", str(folder), str(target), "--scheme", scheme]) == 0
    source = SafetensorsWeights(target, read_model_config(target), None)
    plain = shutil.copytree(folder, tmp_path / "widened")
    tensors, widened = load_file(plain / "model.safetensors"), set()
    for name, tensor in tensors.items():
        if "_proj" in name and tensor.ndim == 2:
            matrix = source.matrix(name.removesuffix(".weight"), *tensor.shape)
            if isinstance(matrix, QuantizedMatrix):
                tensors[name] = np.ascontiguousarray(widen(matrix))
                widened.add(name.split(".")[-2])
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    assert widened >= {"q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
    with small_llm(target, backend=backend) as llm:
        assert score(llm, TOKENS) == pytest.approx(transformers_logprobs(plain, TOKENS), abs=2e-4)


@pytest.mark.parametrize("cache_dtype", ["float32", "int8"])
def test_asks_rewinds_and_chunks_leave_a_pinned_streams_bits_alone(case, cache_dtype):
    def begin(stream):
        stream.append(token_ids=TOKENS[:10])
        stream.append(token_ids=TOKENS[10:16], pin=True)

    with small_llm(case("deepseek-v3"), kv_cache_dtype=cache_dtype) as llm:
        with llm.stream(**RING) as plain:
            begin(plain)
            expected = appended(plain, TOKENS[16:])
        with llm.stream(**RING) as busy:
            begin(busy)
            scores = []
            for start in range(16, 90, 13):
                busy.ask("What now?", max_tokens=3, temperature=0)
                busy.generate(max_tokens=5, temperature=0, ignore_eos=True)
                busy.rewind(keep_tokens=0)
                scores += appended(busy, TOKENS[start : start + 13])
    assert scores == expected


def test_speculation_prefix_hits_and_preemption_change_no_bit(case):
    prompts = [TOKENS[:8] * 5 + TOKENS[n : n + 3] for n in range(4)]
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)

    def generated(**flags):
        with small_llm(case("deepseek-v2"), max_model_len=96, **flags) as llm:
            outputs = [each.outputs[0] for each in llm.generate(prompts, params)]
        return [(list(each.token_ids), each.cumulative_logprob) for each in outputs]

    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    tight = 10 * 16 * 3 * 160  # ten blocks, where the four requests need six each
    pressed = {"speculative_config": ngram, "enable_prefix_caching": True}
    assert generated(kv_cache_memory_bytes=tight, **pressed) == generated()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("kv_lora_rank", 36, "a multiple of 8"),
        ("kv_lora_rank", 1024, "at most 512"),
        ("qk_rope_head_dim", 128, "at most 64"),
        ("topk_method", "noaux_tc", "greedy or group_limited_greedy"),
        ("moe_layer_freq", 2, "1: ringserve does not implement it"),
    ],
)
def test_what_cannot_run_is_refused_by_its_key(case, tmp_path, key, value, expected):
    (tmp_path / "config.json").write_bytes((case("deepseek-v2") / "config.json").read_bytes())
    edit(tmp_path / "config.json", **{key: value})
    assert f"{key} must be {expected}" in refusal(tmp_path, load_format="dummy")
