"""Checkpoints as people have them: they load, or one line says why not."""

import json
import shutil
import socket
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ringserve.errors import StartupError
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import read_model_config
from tests.models.loading import edit, load, refusal, scores
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.server import environment


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def test_shards_load_and_a_missing_one_is_named(tiny_model, tmp_path):
    sharded = tiny_checkpoint(tmp_path, shard_size="100KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    assert scores(load(sharded)) == scores(load(tiny_model))
    shards[-1].unlink()
    assert f"{shards[-1].name} is missing" in refusal(sharded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_with_a_bom_and_crlf(tiny_model, folder, encoding):
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert scores(load(folder)) == scores(load(tiny_model))


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_truncated_weights(folder, kept):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    assert "model.safetensors is truncated" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "lack model.layers.0.mlp.gate"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok must be at most 4"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group"),
        ({"model_type": "sarvam_moe", "score_function": "softmax"}, "score_function"),
        ({"model_type": "jamba"}, "'jamba'"),
        ({"model_type": "qwen3", "use_qk_norm": False}, "use_qk_norm"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ({"model_type": "llava", "vision_config": {}}, "images"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "embeddings"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classification"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'gpt2'"),
        ({"rope_parameters": {"rope_type": "mrope"}}, "'mrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "relu"}, "activation"),
        ({"head_dim": 1024}, "at most 512"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"intermediate_size": 128}, "has shape [96, 64]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_what_cannot_run_is_named(folder, changes, named):
    edit(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_any_value_under_any_key_loads_or_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    refused = 0
    for key in [*config, "rope_scaling", "layer_types", "text_config", "quantization_config"]:
        for value in (None, -1, 0, 1.5, "x", [], [[]], {}, {"type": []}, True):
            (folder / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                load(folder)
            except StartupError:
                refused += 1
    assert refused > 100


def test_fp8_tensors_are_named_even_if_the_config_is_silent(folder):
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    assert "FP8" in refusal(folder)


def test_folders_of_other_things(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "must be safetensors" in refusal(folder)
    assert "is a file" in refusal(folder / "pytorch_model.bin")
    (folder / "config.json").write_text('{\n"a": 1,\n}}')
    assert "not valid JSON at line" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert "LoRA" in refusal(folder)


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "tpu"},
        {"dtype": "int4"},
        {"quantization": "gguf"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"load_format": "gguf"},
        {"generation_config": "nowhere"},
    ],
    ids=str,
)
def test_flags_that_cannot_be_honoured(tiny_model, flags):
    ((name, value),) = flags.items()
    message = refusal(tiny_model, **flags)
    assert name.replace("_", "-") in message
    assert value in message


def test_a_missing_torch_names_the_extra(tiny_model, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("ringserve.backends.torch")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "ringserve[torch]" in refusal(tiny_model, backend="torch")


def test_dummy_weights_need_only_the_config(folder):
    (folder / "model.safetensors").unlink()
    assert np.isfinite(scores(load(folder, load_format="dummy"))).all()


def test_precision_follows_the_flag_then_the_config_then_the_tensors(folder):
    assert load(folder, dtype="half").layout.dtype == "float16"
    edit(folder / "config.json", dtype=None, torch_dtype="bfloat16")
    assert load(folder).layout.dtype == "bfloat16"
    edit(folder / "config.json", torch_dtype=None)
    assert load(folder).layout.dtype == "float32"
    assert load(folder, dtype="bfloat16").weight_bytes < 0.6 * load(folder).weight_bytes


def test_generation_config(folder, tmp_path):
    edit(folder / "generation_config.json", eos_token_id=[7, 9999], top_k=20, max_new_tokens=5)
    assert load(folder).sampling_defaults == {"top_k": 20, "max_tokens": 5}
    neutral = load(folder, generation_config="vllm")
    assert (neutral.sampling_defaults, neutral.stop_token_ids) == ({}, {2, 7})
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5}')
    assert load(folder, generation_config=str(tmp_path)).sampling_defaults == {"temperature": 0.5}
    edit(folder / "generation_config.json", top_p=7)
    assert "top_p" in refusal(folder)


@pytest.mark.parametrize(
    "name", ["", "modle", "./modle", "/no/model", "~/no-model", "a/b/c", "models/modle", "a b/c"]
)
def test_a_mistyped_path_is_not_sent_to_a_hub(name, tmp_path, monkeypatch, no_network):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(StartupError, match="folder"):
        resolve_model(name)


def test_a_cached_model_needs_no_network(request):
    cached = resolve_model(SMOL)
    request.getfixturevalue("no_network")
    assert resolve_model(SMOL) == resolve_model(SMOL, cached.name, weights=False) == cached


def test_a_model_that_is_not_cached_while_offline(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "ringserve", "serve", SMOL, "--port", "0"],
        env=environment(HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "not in the cache" in line


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_peaks_near_the_size_of_the_weights():
    program = f"""
import re
from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
runner = Runner(EngineConfig(model={str(resolve_model(SMOL))!r}))
print((peak() - before) / runner.weight_bytes)
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) < 1.25


def test_layers_are_dealt_into_equal_groups_widest_first(folder):
    config = folder / "config.json"
    edit(config, model_type="gemma3_text", num_hidden_layers=13, sliding_window=512)
    groups = read_model_config(folder).groups
    assert [group.window for group in groups] == [None, *[512] * 6]
    assert [group.layers for group in groups[:2]] == [(5, 11), (0, 1)]
    assert groups[-1].layers == (12,)
    edit(config, model_type="gemma2", sliding_window=8192)  # no less than the trained context
    assert [(len(g.layers), g.window) for g in read_model_config(folder).groups] == [(13, None)]
