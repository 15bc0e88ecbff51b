"""4-bit checkpoints as other tools write them, and int4 made here."""

import functools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ringserve.backends.protocol import QuantizedMatrix
from ringserve.config import EngineConfig
from ringserve.models import int4, quantized
from ringserve.models.config import read_model_config
from ringserve.models.convert import write_quantized
from ringserve.models.quantization import read_quantization
from ringserve.models.settings import Settings
from ringserve.planner.node import NodeSetup
from tests.models import four_bit_checkpoints as checkpoints
from tests.models.families import save_multimodal, save_tiny
from tests.models.four_bit_checkpoints import compressed_tensors, only, write
from tests.models.fp8_checkpoints import dequantised
from tests.models.loading import edit, load, refusal, scores
from tests.models.test_fp8 import change_tensors, source_of
from tests.parallel.test_shards import run
from tests.support.checkpoints import shared_file, tiny_checkpoint

UP = "model.layers.1.mlp.up_proj"
PACKED = "pack-quantized"
FORMATS = {
    "w4a16": lambda: compressed_tensors("W4A16", PACKED, group_size=64),
    "w4a16-asymmetric": lambda: compressed_tensors("W4A16_ASYM", PACKED, group_size=32),
    "w4a16-channel": lambda: compressed_tensors(
        "W4A16_ASYM", PACKED, strategy="channel", group_size=None
    ),
    "mxfp4": lambda: compressed_tensors("MXFP4", "mxfp4-pack-quantized"),
    "nvfp4": lambda: compressed_tensors("NVFP4A16", "nvfp4-pack-quantized"),
    "modelopt": checkpoints.modelopt_nvfp4,
    "gptq": lambda: checkpoints.gptq(128),  # the MLP's last group is short
    "gptq-channel": lambda: checkpoints.gptq(-1, desc_act=True),
    "gptq-v2-act-order": lambda: checkpoints.gptq(32, True, "gptq_v2"),
    "awq": lambda: checkpoints.awq(64),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        if family in ("llama", "qwen2", "phi3"):
            return tiny_checkpoint(folder, family, hidden_size=128, intermediate_size=192)
        return save_tiny(folder, family)

    return functools.cache(save)


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    @functools.cache
    def folders(name, family="qwen2"):
        encode, config = FORMATS[name]()
        return write(plain(family), tmp_path_factory.mktemp(name), only(encode, "_proj"), config)

    return folders


def assert_same_weights(folder, widened, rtol=0.0):
    source, encoded = source_of(folder), 0
    for name, weight in load_file(widened / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            matrix = source.matrix(name.removesuffix(".weight"), *weight.shape)
            encoded += matrix.format != "fp8"
            np.testing.assert_allclose(quantized.widen(matrix), weight, rtol, err_msg=name)
    assert encoded >= 8


def assert_same_scores(folder, widened, sizes=(1,)):
    """The cpu backend rounds activations to int8 and scales to bfloat16."""
    expected = np.array(run(widened)[0])
    for size in sizes:
        # The library rounds FP4's weights to bfloat16.
        exact = np.abs(run(folder, size, backend="torch")[0] - expected)
        assert np.median(exact) < (0.01 if "fp4" in load(folder).weight_format else 1e-5)
        assert np.median(np.abs(run(folder, size)[0] - expected)) < 0.04


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_holds_the_weights_that_its_writer_means(written, name):
    assert_same_weights(*written(name), rtol=2**-8 if name in ("nvfp4", "modelopt") else 0)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_on_one_rank_and_on_three(written, name):
    assert_same_scores(*written(name), sizes=(1, 3))


@pytest.mark.parametrize(
    "family, name",
    [
        ("phi3", "awq"),
        ("phi3", "gptq-v2-act-order"),
        ("qwen3-moe", "gptq-v2-act-order"),
        ("qwen3-moe", "modelopt"),
    ],
)
def test_fused_projections_and_experts(written, family, name):
    assert_same_scores(*written(name, family), sizes=(1, 2))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["gptq-v2-act-order", "nvfp4"])
def test_the_weights_stay_at_four_bits(written, name, backend):
    folder, widened = written(name)
    tables = 2 * 384 * 128 * 2
    narrow, wide = (
        load(each, backend=backend, dtype="bfloat16").weight_bytes - tables
        for each in (folder, widened)
    )
    assert narrow / wide < (0.36 if backend == "cpu" else 0.4)


def test_gpt_oss_stacks_of_mxfp4_blocks(plain, tmp_path):
    widened = load_file(plain("gpt-oss") / "model.safetensors")
    stored, random = dict(widened), torch.Generator().manual_seed(0)
    for name in [name for name in widened if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=random, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    folder, reference = checkpoints.save_both(plain("gpt-oss"), tmp_path, stored, widened, config)
    assert_same_scores(folder, reference, sizes=(1, 2))
    assert run(folder, backend="torch")[0] == pytest.approx(run(reference)[0], abs=1e-4)
    size = load(folder, quantization="mxfp4").weight_bytes
    assert load(folder, load_format="dummy").weight_bytes == size


def test_formats_mix_and_the_router_and_the_head_may_be_quantised(plain, tmp_path):
    symmetric, config = compressed_tensors("W4A16", PACKED, group_size=32)
    asymmetric, _ = compressed_tensors("W4A16_ASYM", PACKED, group_size=32)
    fp8, other = compressed_tensors("FP8", "float-quantized", strategy="channel")
    narrow = config["config_groups"]["group_0"]
    wide = other["config_groups"]["group_0"] | {"targets": ["re:.*o_proj"]}
    wide["input_activations"] = None
    config |= {"format": "mixed-precision", "config_groups": {"a": narrow, "b": wide}}

    def encode(module, weight):
        if module != "model.layers.0.self_attn.k_proj":
            by_name = {"o_proj": fp8, "v_proj": asymmetric}
            return by_name.get(module.rpartition(".")[2], symmetric)(module, weight)

    folder, widened = write(plain("qwen3-moe"), tmp_path, encode, config)
    assert "lm_head.weight_packed" in load_file(folder / "model.safetensors")
    assert_same_scores(folder, widened, sizes=(1, 2))


def test_compressed_tensors_older_order_of_groups(plain, tmp_path):
    _, config = compressed_tensors("W4A16_ASYM", PACKED, group_size=32)
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def encode(_, weight):
        codes, zeros, scales, groups, rounded = checkpoints.round_groups(weight, 32, shuffled=True)
        stored = {"packed": checkpoints.words(codes), "zero_point": checkpoints.words(zeros.T).T}
        stored |= {"scale": scales, "g_idx": groups}
        return {f"weight_{name}": tensor for name, tensor in stored.items()}, rounded

    assert_same_weights(*write(plain("qwen2"), tmp_path, only(encode, "_proj"), config))


def test_a_gptq_zero_point_of_zero_borrows_from_its_neighbour(written, tmp_path):
    """GPTQModel lowers the zero points by one subtraction from each word."""
    folder = shutil.copytree(written("gptq")[0], tmp_path / "model")
    zeros = torch.arange(192)[None] % 3 * 7
    change_tensors(folder, {f"{UP}.qzeros": checkpoints.words(zeros) - 0x11111111})
    assert np.array_equal(source_of(folder).matrix(UP, 192, 128).zero_points, zeros.T)


@pytest.mark.parametrize(
    "name, file, config",
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_file_beside_the_config_may_describe_it(written, tmp_path, name, file, config):
    folder = shutil.copytree(written(name)[0], tmp_path / "model")
    edit(folder / "config.json", quantization_config=None)
    assert "config.json" in refusal(folder)
    (folder / file).write_text(json.dumps(config))
    assert scores(load(folder)) == scores(load(written(name)[0]))


@pytest.mark.parametrize(
    "name, part, tensor, named",
    [
        ("gptq", "qzeros", None, "lack"),
        ("gptq", "qzeros", torch.zeros(1, 24), "packed 32-bit words"),
        ("gptq", "qweight", torch.zeros(32, 192, dtype=torch.int32), "shape [32, 192]"),
        ("gptq", "scales", torch.full((1, 192), math.inf), "not finite"),
        ("gptq-v2-act-order", "g_idx", None, "lack"),
        ("gptq-v2-act-order", "g_idx", torch.arange(128), "numbers below 4"),
        ("awq", "scales", torch.ones(16, 192), "groups of 8"),
        ("w4a16", "weight_scale", torch.ones(192), "shape [192]"),
        ("w4a16-asymmetric", "weight_zero_point", None, "lack"),
        ("nvfp4", "weight_global_scale", torch.zeros(1), "above 0"),
        ("mxfp4", "weight_scale", torch.full((192, 4), 255, dtype=torch.uint8), "not finite"),
    ],
)
def test_damaged_tensors_are_named(written, tmp_path, name, part, tensor, named):
    folder = shutil.copytree(written(name)[0], tmp_path / "model")
    change_tensors(folder, {f"{UP}.{part}": tensor})
    message = refusal(folder)
    assert UP in message and named in message


def test_flags_beside_a_four_bit_checkpoint(plain, written):
    folder = written("gptq")[0]
    size = load(folder).weight_bytes
    for flag in ("gptq", "gptq_marlin", "moe_wna16"):
        assert load(folder, quantization=flag).weight_bytes == size
    for flag in ("awq", "compressed-tensors", "fp8", "int8"):
        assert "INT4 already, by the method gptq" in refusal(folder, quantization=flag)
    assert load(folder, quantization="int4").weight_bytes < size  # the tables become int8
    assert load(folder, load_format="dummy").weight_bytes == size
    assert "nvfp4 weights" in load(written("modelopt")[0], quantization="modelopt_fp4").description
    assert "needs a checkpoint" in refusal(plain("qwen2"), quantization="awq")


@pytest.mark.parametrize("seed", range(20))
def test_any_order_and_any_cut_keep_the_weights(seed):
    rng = np.random.default_rng(seed)
    inputs, group = rng.integers(33, 300), rng.choice([16, 32])
    count = -(-inputs // group)
    even = rng.permutation(inputs) // group
    groups = rng.permutation(even) if seed % 2 else rng.integers(count, size=inputs)
    codes, zeros = (rng.integers(16, size=(3, size), dtype=np.uint8) for size in (inputs, count))
    scales = rng.normal(size=(3, count)).astype(np.float32)
    matrix = QuantizedMatrix(
        format="int4", codes=codes, scales=scales, group=group, zero_points=zeros
    )
    own = slice(*sorted(rng.choice(inputs + 1, 2, replace=False)))
    parts = [quantized.cut(quantized.sort_by_group(matrix, each), own) for each in (groups, even)]
    weights = (codes.astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    assert np.array_equal(quantized.widen(parts[0]), weights[:, own])
    if seed % 2:  # as two experts' orders would be
        assert parts[0].codes.shape == parts[1].codes.shape


@pytest.mark.parametrize("name", ["phi3", "granitemoe", "gemma4-experts", "gpt-oss"])
def test_quantize_writes_what_int4_at_load_gives(plain, tmp_path, name):
    source, out = plain(name), tmp_path / "int4"
    write_quantized(source, out, "int4")
    runners = [load(each, quantization="int4") for each in (source, out)]
    assert "int4 weights" in runners[0].description
    assert scores(runners[0]) == scores(runners[1])
    if name != "gemma4-experts":  # its attention is so sharp that any rounding shows
        assert 1e-3 < np.median(np.abs(np.array(run(out)[0]) - run(source)[0])) < 0.3


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_transformers_loads_the_same_int4_weights(plain, tmp_path, monkeypatch, family):
    monkeypatch.setattr(int4, "becomes_int4", lambda module, _: "layers.0.mlp" not in module)
    source = plain(family) if family == "qwen2" else save_multimodal(tmp_path / family, family)
    write_quantized(source, tmp_path / "int4", "int4")
    ours, compared = source_of(tmp_path / "int4"), 0
    for name, weight in dequantised(tmp_path / "int4").items():
        if name.endswith("_proj.weight") and "vision" not in name:
            module = name.removesuffix(".weight").replace("language_model.", "")
            assert np.array_equal(ours.read(f"{module}.weight", *weight.shape), weight)
            compared += 1
    assert compared >= 14


def test_int4_refuses_weights_that_are_not_finite(plain, tmp_path):
    folder = shutil.copytree(plain("qwen2"), tmp_path / "model")
    for value in (math.nan, math.inf, -math.inf):
        weight = torch.ones(192, 128)
        weight[5, 70] = value
        change_tensors(folder, {f"{UP}.weight": weight})
        assert "not finite" in refusal(folder, quantization="int4")


def test_every_published_quantisation_is_read():
    found = {}
    for path in shared_file("published").glob("configs/*/config.json"):
        if "minimax_m2" not in path.read_text() or "NVFP4" in str(path):
            stored = read_quantization(Settings.read(path))
            found[path.parent.name] = stored and stored.weight_format
    assert {found[name] for name in found if name.endswith("NVFP4")} == {"nvfp4", None}
    assert found["openai--gpt-oss-20b"] == found["moonshotai--Kimi-K3"] == "mxfp4"
    assert found["moonshotai--Kimi-K2.5"] == "int4"


@pytest.mark.parametrize(
    "name, quantised, gigabytes",
    [
        ("openai--gpt-oss-20b", {"experts"}, 14.4),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", {"experts"}, 19.1),
        ("nvidia--Gemma-4-31B-IT-NVFP4", {"dense"}, 32.7),
    ],
)
def test_the_planner_counts_only_the_quantised_layers_as_narrow(name, quantised, gigabytes):
    shape = read_model_config(shared_file(f"published/configs/{name}"))
    weights = NodeSetup(config=EngineConfig(), shape=shape).weights()
    counts, sizes = vars(weights.parameters), vars(weights.bytes)
    parts = ("dense", "experts", "head")
    assert {part for part in parts if sizes[part] < 2 * counts[part]} == quantised
    assert weights.total_bytes == pytest.approx(gigabytes * 1e9, rel=0.02)
