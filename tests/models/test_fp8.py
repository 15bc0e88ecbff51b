"""FP8 checkpoints as other tools write them, and FP8 made at load."""

import functools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringserve.backends.protocol import QuantizedMatrix
from ringserve.config import EngineConfig
from ringserve.models import quantized
from ringserve.models.config import read_model_config
from ringserve.models.formats import open_weights
from tests.models.fp8_checkpoints import (
    FP8,
    SHAPE,
    compress,
    dequantised,
    typical_error,
    write_fp8_method,
)
from tests.models.loading import edit, load, refusal
from tests.support.checkpoints import shared_file, tiny_checkpoint
from tests.support.naive import transformers_logprobs
from tests.support.scoring import random_tokens, score, small_llm

TOKENS = random_tokens(40)
LAYER = "model.layers.1"
CHANNEL = {"targets": ["Linear"], "weights": FP8 | {"strategy": "channel"}}
COMPRESSED = {
    "tensor": {"groups": {"FP8": ["Linear"]}},
    "channel": {"groups": {"FP8_DYNAMIC": ["Linear"]}},
    "block": {"groups": {"FP8_BLOCK": ["Linear"]}},
    "weights-only-with-the-head": {"groups": {"all": CHANNEL}, "ignore": []},
    "mixed": {
        "groups": {"all": CHANNEL, "FP8_BLOCK": ["re:.*mlp.*"], "FP8": [f"{LAYER}.mlp.down_proj"]},
        "ignore": ["lm_head", f"{LAYER}.self_attn.k_proj"],
    },
    "cache": {"groups": {"all": CHANNEL}, "kv_cache_scheme": FP8 | {"strategy": "tensor"}},
}
FP8_METHOD = {
    "static": {"scale_name": "weight_scale", "activation_scheme": "static"},
    "dynamic-with-ignored-layers": {
        "scale_name": "weight_scale",
        "ignored": [f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.v_proj"],
    },
    "block": {"scale_name": "weight_scale_inv", "weight_block_size": [128, 128], "fmt": "e4m3"},
    "short-blocks-of-powers-of-two": {
        "scale_name": "weight_scale_inv",
        "weight_block_size": [48, 80],
        "scale_fmt": "ue8m0",
    },
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(
        lambda kind: tiny_checkpoint(tmp_path_factory.mktemp(kind), kind, **SHAPE)
    )


@pytest.fixture(scope="module")
def compressed(plain, tmp_path_factory):
    root = tmp_path_factory.mktemp("compressed")
    return functools.cache(lambda name: compress(plain("llama"), root / name, **COMPRESSED[name]))


@pytest.fixture
def static(plain, tmp_path):
    write_fp8_method(plain("llama"), tmp_path / "static", **FP8_METHOD["static"])
    return tmp_path / "static"


def source_of(folder):
    return open_weights(folder, EngineConfig(), read_model_config(folder))


def assert_same_weights(folder, expected):
    source, encoded = source_of(folder), 0
    for name, weight in expected.items():
        if name.endswith(("_proj.weight", "lm_head.weight")):
            matrix = source.matrix(name.removesuffix(".weight"), *weight.shape)
            encoded += isinstance(matrix, QuantizedMatrix)
            ours = quantized.widen(matrix) if isinstance(matrix, QuantizedMatrix) else matrix
            assert np.array_equal(ours, weight), name
    assert encoded >= 8


def scores(folder, **flags):
    with small_llm(folder, **flags) as llm:
        return np.array(score(llm, TOKENS))


def scores_with(weights, original, tmp_path):
    """Transformers' scores with these weights, and activations in float32."""
    folder = shutil.copytree(original, tmp_path / "widened")
    names = load_file(folder / "model.safetensors")
    save_file({name: torch.tensor(weights[name]) for name in names}, folder / "model.safetensors")
    return np.array(transformers_logprobs(folder, TOKENS))


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_weights_are_the_librarys_own(plain, compressed, name, tmp_path):
    weights = dequantised(compressed(name))
    assert_same_weights(compressed(name), weights)
    expected = scores_with(weights, plain("llama"), tmp_path)
    assert scores(compressed(name), kv_cache_dtype="float32") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", COMPRESSED)
def test_torch_rounds_activations_and_cache_as_the_library_does(compressed, name):
    assert typical_error(compressed(name)) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize("name", FP8_METHOD)
def test_quant_method_fp8(plain, name, family, tmp_path):
    folder = tmp_path / "fp8"
    weights = write_fp8_method(plain(family), folder, **FP8_METHOD[name])
    expected = scores_with(weights, plain(family), tmp_path)
    assert scores(folder) == pytest.approx(expected, abs=1e-4)
    assert 1e-3 < np.abs(scores(folder, backend="torch") - expected).mean() < 0.15


PER_CHANNEL = {"block": (1, 1024)}
MODELOPT = {
    "FP8": ({"activation_scheme": "static"}, "static"),
    "W8A16_FP8": ({}, None),
    "FP8_PER_CHANNEL_PER_TOKEN": (PER_CHANNEL | {"scale_shape": lambda n, _: (n,)}, "dynamic"),
    "fp8_pb_wo": ({"block": (128, 128), "scale_shape": lambda n, k: (n, 1, k, 1)}, "dynamic"),
}


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("algorithm", MODELOPT)
def test_modelopt(plain, algorithm, place, tmp_path):
    folder, (layout, activations) = tmp_path / "fp8", MODELOPT[algorithm]
    weights = write_fp8_method(plain("llama"), folder, scale_name="weight_scale", **layout)
    if place == "config.json":
        config = {"quant_method": "modelopt", "quant_algo": algorithm, "kv_cache_scheme": FP8}
        edit(folder / place, quantization_config=config)
    else:
        edit(folder / "config.json", quantization_config=None)
        config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        (folder / place).write_text(json.dumps({"quantization": config}))
    assert_same_weights(folder, weights)
    assert source_of(folder).matrix(f"{LAYER}.mlp.up_proj", 384, 256).activations == activations
    assert "fp8 weights and fp8 cache" in load(folder, quantization="modelopt").description


def test_modelopt_is_judged_by_its_small_files_alone(tiny_model, tmp_path):
    def describe(**layers):
        layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
        config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))

    shutil.copy(tiny_model / "config.json", tmp_path)
    describe(a="FP8", b="W8A16_FP8")
    stored = read_model_config(tmp_path).quantization
    assert [stored.stated_scheme(name).activations for name in "ab"] == ["static", None]
    describe(a="FP8", b="W4A8_AWQ")
    assert "ModelOpt's W4A8_AWQ" in refusal(tmp_path)


def test_fbgemm_bounds_the_activations_scale(plain, tmp_path):
    folder = tmp_path / "fp8"
    weights = write_fp8_method(plain("llama"), folder, scale_name="weight_scale", **PER_CHANNEL)
    expected, errors = scores_with(weights, plain("llama"), tmp_path), []
    for bound in (1200.0, 0.5):
        config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": bound}
        edit(folder / "config.json", quantization_config=config)
        errors.append(np.abs(scores(folder, backend="torch") - expected).mean())
    assert_same_weights(folder, weights)
    assert errors[0] < 0.15 < errors[1]


def test_fused_parts_keep_their_weight_scales_and_share_the_largest_input_scale(static):
    source, sizes = source_of(static), {"q": 256, "k": 64, "v": 64}
    parts = quantized.fuse(
        [source.matrix(f"{LAYER}.self_attn.{n}_proj", sizes[n], 256) for n in sizes]
    )
    assert len({part.scales[0, 0] for part in parts}) == 3
    assert [part.input_scale for part in parts] == pytest.approx([0.03] * 3)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_fp8_at_load_takes_a_byte_for_each_weight_and_cached_number(plain, backend):
    flags = {"quantization": "fp8", "kv_cache_dtype": "fp8", "backend": backend}
    wide, narrow = (
        load(plain("llama"), dtype="bfloat16"),
        load(plain("llama"), dtype="half", **flags),
    )
    assert narrow.weight_bytes < 0.62 * wide.weight_bytes
    assert narrow.layout.block_bytes == wide.layout.block_bytes / 2
    assert "fp8 weights and fp8 cache" in narrow.description
    assert 1e-3 < np.abs(scores(plain("llama"), **flags) - scores(plain("llama"))).mean() < 0.2


def test_a_checkpoints_cache_scales_are_used(compressed):
    folder = compressed("cache")
    assert source_of(folder).cache_scales(f"{LAYER}.self_attn") == pytest.approx((0.013, 0.047))
    assert load(folder).layout.dtype == "fp8"
    assert np.abs(scores(folder) - scores(folder, backend="torch")).mean() < 0.005


@pytest.mark.parametrize(
    "names",
    [
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("kv_scale",),
    ],
)
def test_other_spellings_of_cache_scales(static, names):
    attention, scales = f"{LAYER}.self_attn", [0.5, 0.25][: len(names)]
    assert source_of(static).cache_scales(attention) == (1, 1)
    stored = zip(names, torch.tensor(scales), strict=True)
    change_tensors(static, {f"{attention}.{name}": scale for name, scale in stored})
    assert source_of(static).cache_scales(attention) == (scales[0], scales[-1])


def group(**changes):
    return {"quant_method": "compressed-tensors", "config_groups": {"one": CHANNEL | changes}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the layout gemv"),
        ({"quant_method": "awq", "w_bit": 3}, "3-bit AWQ"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit GPTQ"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "Marlin"),
        ({"quant_method": "gptq", "group_size": 8}, "group_size"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "modelopt", "kv_cache_scheme": "INT8"}, "INT8 cache"),
        (
            {"quant_method": "modelopt", "kv_cache_scheme": {"type": "float", "num_bits": 4}},
            "float4",
        ),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "high"}, "activation_scale_ub"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "activation_scheme": "lazy"}, "activation_scheme"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (group(weights={"num_bits": 4, "type": "int", "strategy": "block"}), "int4 weights"),
        (group(weights={"num_bits": 8, "type": "int"}), "int8 weights"),
        (group(weights={"num_bits": 4, "type": "float"}), "float4 weights"),
        (group(weights=FP8 | {"strategy": "group", "group_size": 32}), "weights by group"),
        (group(weights=FP8 | {"symmetric": False}), "asymmetric"),
        (group(input_activations={"type": "int", "dynamic": True}), "int8 dynamic activations"),
        (group(input_activations=FP8 | {"strategy": "token"}), "static activations by token"),
        (group(output_activations=FP8), "output activations"),
        (group(targets=["re:("]), "regular expression"),
        (group() | {"format": "pack-quantized"}, "pack-quantized"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (group() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (group() | {"kv_cache_scheme": FP8 | {"strategy": "attn_head"}}, "cache by attn_head"),
    ],
)
def test_other_schemes_are_refused_by_name(tiny_model, tmp_path, config, named):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit(tmp_path / "config.json", quantization_config=config)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("weight_scale", None, "lack"),
        ("input_scale", None, "lack"),
        ("input_scale", torch.tensor(0.0), "above 0"),
        ("weight_scale", torch.tensor(math.inf), "not finite"),
        ("weight_scale", torch.ones(5, 5), "shape [5, 5]"),
        ("weight", torch.full((384, 256), math.nan).to(torch.float8_e4m3fn), "not finite"),
        ("weight", torch.ones(384, 256).to(torch.float8_e5m2), "E5M2"),
    ],
)
def test_damaged_fp8_tensors_are_named(static, name, tensor, named):
    change_tensors(static, {f"{LAYER}.mlp.up_proj.{name}": tensor})
    assert f"up_proj.{name}" in refusal(static)
    assert named in refusal(static)


def test_flags_beside_an_fp8_checkpoint(plain, static):
    assert "FP8 already" in refusal(static, quantization="int8")
    assert "needs a checkpoint" in refusal(plain("llama"), quantization="compressed-tensors")
    size = load(static).weight_bytes
    assert load(static, quantization="fp8").weight_bytes == size
    assert load(static, load_format="dummy").weight_bytes == size


@pytest.mark.parametrize(
    ("size", "backend", "length"),
    [
        ("135M", "cpu", 1024),
        *(
            pytest.param(size, backend, 2048, marks=pytest.mark.slow)
            for size in ("135M", "360M")
            for backend in ("cpu", "torch")
        ),
    ],
)
def test_perplexity_is_within_three_percent_of_bfloat16(size, backend, length):
    text = shared_file("jack-sheppard.txt").read_text()[: 8 * length]
    perplexities = []
    for flags in ({}, {"quantization": "fp8", "backend": backend}):
        with small_llm(
            f"HuggingFaceTB/SmolLM2-{size}-Instruct",
            kv_cache_memory_bytes=200 << 20,
            max_model_len=length,
            **flags,
        ) as llm:
            tokens = llm.get_tokenizer().encode(text)[:length]
            perplexities.append(math.exp(-np.mean(score(llm, tokens))))
    print(f"{size} on {backend}: bfloat16 {perplexities[0]:.2f}, FP8 {perplexities[1]:.2f}")
    assert perplexities[1] == pytest.approx(perplexities[0], rel=0.03)
