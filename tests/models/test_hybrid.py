"""Hybrid models: decoding, weight formats, memory and refusals. test_families.py has the rest."""

import functools
import json

import numpy as np
import pytest

from ringserve.cli.main import main
from ringserve.errors import StartupError
from ringserve.models.config import read_model_config
from ringserve.models.sharding import cache_layout, plan_shards
from tests.models.families import CASES, save_tiny
from tests.models.test_configs import unquantised
from tests.support.checkpoints import SHARED_DATA, TINY
from tests.support.naive import transformers_logprobs
from tests.support.scoring import random_tokens, score, small_llm

TOKENS = random_tokens(40)
NAMES = ["qwen3.5", "qwen3.5-moe", "lfm2", "lfm2-moe"]
PUBLISHED = sorted(SHARED_DATA.glob("published/configs/*Qwen3.[56]*"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_token_by_token(model, name, backend):
    with small_llm(model(name), backend=backend, max_num_batched_tokens=1) as llm:
        actual = score(llm, TOKENS)
    assert actual == pytest.approx(transformers_logprobs(model(name), TOKENS), abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        ({"dtype": "bfloat16"}, 0.03),
        ({"quantization": "int8", "kv_cache_dtype": "int8", "block_size": 8}, 0.08),
        ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.3),
        ({"quantization": "int4"}, 0.7),
    ],
    ids=["bfloat16", "int8", "fp8", "int4"],
)
def test_narrow_formats_stay_close(model, name, flags, bound):
    with small_llm(model(name), **flags) as llm:
        errors = np.subtract(score(llm, TOKENS), transformers_logprobs(model(name), TOKENS))
    assert 1e-5 < np.abs(errors).mean() < bound


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "lfm2-moe"])
def test_a_quantised_checkpoint_is_the_model_quantised_at_load(model, tmp_path, name, scheme):
    assert main(["quantize", str(model(name)), str(tmp_path / "out"), "--scheme", scheme]) == 0
    with (
        small_llm(tmp_path / "out", quantization=scheme) as stored,
        small_llm(model(name), quantization=scheme) as at_load,
    ):
        assert score(stored, TOKENS) == pytest.approx(score(at_load, TOKENS), abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_the_planner_and_start_up_state_a_streams_memory(model, capsys, name):
    flags = {"kv_cache_memory_bytes": 16 << 20, "max_model_len": 512, "window": 300}
    with small_llm(model(name), **flags) as llm, llm.stream(format="raw") as stream:
        capacity, reserved = llm.engine.capacity, stream.info.kv_bytes
        used_blocks = llm.engine.client.core.scheduler.stream_blocks
    assert reserved == used_blocks * capacity.layout.block_bytes
    assert capacity.describe()[-1].startswith("Recurrent state: ")
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    arguments += ["--hardware", "h100", "--gpus-per-node", "1", "--json"]
    assert main(["plan", str(model(name)), *arguments]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["kv_bytes_per_stream"] == reserved
    assert plan["max_streams"] == capacity.max_default_streams


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_every_rank_of_a_published_model_has_room_for_its_state(folder):
    config = read_model_config(folder)
    assert config.warnings == ()
    whole = cache_layout(config, 16, "bfloat16")
    for sizes in ((1, 1), (8, 1), (4, 3), (1, 32)):
        for shard in plan_shards(config, *sizes):
            own = shard.layout(config, whole)
            assert (own.state is not None) == bool(shard.recurrent_layers(config))
            assert not own.state or own.state.num_bytes <= own.state_blocks * own.block_bytes


def test_lfm2s_published_keys_are_all_understood(tmp_path):
    config = {"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024, "num_heads": 16}
    config |= {"num_attention_heads": 16, "num_hidden_layers": 16, "use_pos_enc": True}
    config |= {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "tie_embedding": True, "norm_eps": 1e-5}
    config |= {"block_ff_dim": 6656, "block_dim": 1024, "block_norm_eps": 1e-5, "conv_dim": 1024}
    config |= {"block_use_swiglu": True, "block_mlp_init_scale": 1.0, "conv_use_xavier_init": True}
    model = read_model_config(unquantised(tmp_path, config))
    assert (model.warnings, model.layers[0].mlp_size) == ((), 4608)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5", "layer_types", ["linear_attention"] * 3),
        ("qwen3.5", "linear_key_head_dim", 24),
        ("qwen3.5", "linear_num_value_heads", 3),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "full_attention"]),
        ("lfm2", "conv_L_cache", 9),
    ],
)
def test_what_the_kernels_cannot_run_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(StartupError, match=f"{key} must be"):
        read_model_config(unquantised(tmp_path, TINY | CASES[name] | {key: value}))
