"""Experts in every format and packing, under load, and over several ranks."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringserve import SamplingParams
from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.models.convert import write_quantized
from tests.models.families import save_multimodal, save_tiny
from tests.models.fp8_checkpoints import write_fp8_method
from tests.models.loading import edit, load, scores
from tests.parallel.test_shards import run
from tests.support.naive import load_reference, transformers_logprobs
from tests.support.scoring import random_tokens, score, small_llm

TOKENS = random_tokens(90)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["sarvam-moe", "gpt-oss"])
def test_narrow_formats_stay_close(tmp_path, name, backend):
    """By the median, since rounding may flip a near tie between two experts."""
    expected = np.array(transformers_logprobs(save_tiny(tmp_path, name), TOKENS))
    for flags, bound in (
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantization": "int8"}, 0.06),
        ({"quantization": "fp8"}, 0.25),
    ):
        with small_llm(tmp_path, backend=backend, **flags) as llm:
            assert 1e-5 < np.median(np.abs(score(llm, TOKENS) - expected)) < bound


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "sarvam-moe"])
def test_transformers_own_packing_loads_like_the_original(tmp_path, name):
    original, repacked = save_tiny(tmp_path / "a", name), save_tiny(tmp_path / "b", name)
    load_reference(original).save_pretrained(repacked, save_original_format=False)
    names = [load_file(folder / "model.safetensors").keys() for folder in (original, repacked)]
    assert names[0] != names[1]
    assert scores(load(repacked)) == scores(load(original))


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "sarvam-moe", "gpt-oss"])
def test_quantize_writes_what_quantising_at_load_gives(tmp_path, name):
    source, out = save_tiny(tmp_path / "source", name), tmp_path / "fp8"
    assert write_quantized(source, out) < 0.6 * (source / "model.safetensors").stat().st_size
    assert scores(load(out)) == scores(load(source, quantization="fp8")) != scores(load(source))


def test_async_scheduling_counts_only_the_experts_that_a_token_reads(tmp_path, monkeypatch):
    config = EngineConfig(model=str(save_tiny(tmp_path, "granitemoe")), backend="cpu", threads=2)
    held = Runner(config).weight_bytes
    for share, overlaps in ((0.9, True), (0.2, False)):
        monkeypatch.setattr("ringserve.backends.cpu.backend._MAX_OVERLAPPED_BYTES", share * held)
        assert Runner(config).overlaps == overlaps


def test_fp8_blocks_in_each_expert(tmp_path):
    source, out = save_tiny(tmp_path / "source", "qwen3-moe"), tmp_path / "fp8"
    blocks = {"scale_name": "weight_scale_inv", "weight_block_size": [16, 16]}
    weights = write_fp8_method(source, out, **blocks)
    save_file({k: torch.tensor(v) for k, v in weights.items()}, source / "model.safetensors")
    expected = run(source)[0]
    for size in (1, 2):
        assert run(out, size)[0] == pytest.approx(expected, abs=2e-4)


def test_fp8_blocks_in_stacks_that_are_stored_by_inputs(tmp_path):
    """As Qwen3-VL's are: [experts, inputs, outputs], and scales with the same axes."""
    plain = save_multimodal(tmp_path / "plain", "qwen3_vl_moe")
    quantised = shutil.copytree(plain, tmp_path / "fp8")
    model = load_reference(plain)
    widened = {name: weight.contiguous() for name, weight in model.state_dict().items()}
    stored, random = dict(widened), torch.Generator().manual_seed(0)
    for name in [name for name in widened if ".experts." in name]:
        experts, outputs, inputs = widened[name].shape
        scales = 0.01 + torch.rand(experts, inputs // 16, outputs // 16, generator=random) / 100
        spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
        stored[name] = (widened[name].mT / spread).contiguous().to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        widened[name] = (stored[name].float() * spread).mT.contiguous()
    save_file(widened, plain / "model.safetensors")
    save_file(stored, quantised / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit(quantised / "config.json", quantization_config=config)
    assert scores(load(quantised)) == pytest.approx(scores(load(plain)), abs=1e-4)


@pytest.mark.parametrize(
    "name", ["glm4-moe", "gpt-oss", "granitemoe", "gemma4-experts", "gemma4-per-layer"]
)
def test_ranks_give_what_one_process_does(tmp_path, name):
    expected, attended = run(save_tiny(tmp_path, name))
    for backend, size, depth in (("cpu", 3, 2), ("cpu", 1, 2), ("torch", 2, 1)):
        logprobs, attention = run(tmp_path, size, depth, backend=backend)
        assert logprobs == pytest.approx(expected, abs=2e-4)
        assert attention == pytest.approx(attended, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sarvam-moe", "gemma4-per-layer"])
def test_ranks_in_processes_stream_on_a_ring(tmp_path, name):
    runs = []
    for size in (1, 2):
        sizes = {"tensor_parallel_size": size, "pipeline_parallel_size": size}
        with small_llm(save_tiny(tmp_path, name), **sizes) as llm:
            runs.append(score(llm, TOKENS, window=24))
    assert runs[1] == pytest.approx(runs[0], abs=2e-4)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_request_gives_the_same_bits_under_any_load(tmp_path, quantization):
    prompts = [random_tokens(20 + 17 * number) for number in range(8)]
    params = SamplingParams(max_tokens=12, temperature=1, seed=3, logprobs=0, ignore_eos=True)

    def generate(**flags):
        with small_llm(tmp_path, quantization=quantization, **flags) as llm:
            return [output.outputs[0].logprobs for output in llm.generate(prompts, params)]

    save_tiny(tmp_path, "glm4-moe")
    alone = generate(max_num_seqs=1)
    assert generate() == generate(threads=2, max_num_batched_tokens=13) == alone
