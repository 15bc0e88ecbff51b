"""Published configs against Transformers' reading of them, and keys that we do not implement."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ringserve.cli.main import main
from ringserve.errors import StartupError
from ringserve.models.config import read_model_config
from ringserve.models.families import FAMILIES, TEXT_MODELS
from ringserve.models.parameters import Parameters
from ringserve.models.recurrent_config import RecurrentConfig
from tests.models.families import CASES, save_tiny
from tests.models.loading import edit, load, refusal, scores
from tests.support.checkpoints import SHARED_DATA, TINY, shared_file

PUBLISHED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(SHARED_DATA.glob("published/configs/*/config.json"))
}
SERVED = [
    name
    for name, config in PUBLISHED.items()
    if {config["model_type"], config.get("text_config", {}).get("model_type")}
    & {*FAMILIES, *TEXT_MODELS}
]


def unquantised(folder, config):
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hollow_model(folder):
    stated = json.loads((folder / "config.json").read_text())
    if "text_config" in stated and stated["model_type"] == "ministral3":
        edit(folder / "config.json", model_type="mistral3")  # as the model's makers spell it
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if "text_config" in stated else AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config)


def assert_same_as_transformers(folder):
    ours, model = read_model_config(folder), hollow_model(folder)
    decoder = model.get_decoder()
    assert ours.warnings == ()
    matrices = [p for name, p in decoder.named_parameters() if p.ndim > 1 and "bias" not in name]
    head = model.get_output_embeddings().weight
    assert ours.tied_embeddings == (head is decoder.embed_tokens.weight)
    expected = sum(p.numel() for p in matrices) + head.numel() * (not ours.tied_embeddings)
    repeated = [each.mixer for each in ours.layers if getattr(each.mixer, "keys_as_values", 0)]
    expected += sum(each.num_kv_heads * each.head_size * ours.hidden_size for each in repeated)
    assert Parameters.of(ours).total == expected
    assert ours.norm_eps == (getattr(decoder.config, "norm_eps", 0) or decoder.config.rms_norm_eps)

    renormalizes = ours.model_type != "deepseek_v2"  # where the router has no such switch
    rotary = type(decoder.rotary_emb)(decoder.config)
    for number, (layer, theirs) in enumerate(zip(ours.layers, decoder.layers, strict=True)):
        assert isinstance(layer.mixer, RecurrentConfig) != hasattr(theirs, "self_attn")
        if isinstance(attention := layer.mixer, RecurrentConfig):
            continue
        kind = "" if hasattr(rotary, "inv_freq") else f"{decoder.config.layer_types[number]}_"
        frequencies = getattr(rotary, f"{kind}inv_freq").numpy()
        assert np.allclose(attention.rope.frequencies, frequencies, rtol=1e-5, atol=0)
        assert attention.rope.amplitude == pytest.approx(
            getattr(rotary, f"{kind}attention_scaling")
        )
        assert attention.scale == pytest.approx(theirs.self_attn.scaling)
        everywhere = getattr(decoder.config, "sliding_window", None)
        window = getattr(theirs.self_attn, "sliding_window", everywhere)
        assert attention.window == (window if window and window < ours.max_positions else None)
        for module in theirs.modules():
            if hasattr(module, "top_k"):
                assert layer.moe.top_k == module.top_k
                assert layer.moe.renormalize == getattr(module, "norm_topk_prob", renormalizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_a_published_config_means_what_it_does_to_transformers(tmp_path, name):
    assert_same_as_transformers(unquantised(tmp_path, PUBLISHED[name]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "sarvam_moe",
        "sarvam_mla",
        "deepseek_v3",
        "param2moe",
        "smollm3",
        "gemma4_text",
        "gpt_oss",
        "lfm2",
    ],
)
def test_a_familys_default_shape_means_what_it_does_to_transformers(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path)


def test_every_published_config_is_read_or_refused_by_its_type(tmp_path):
    shared_file("published")
    for name, config in PUBLISHED.items():
        if name in SERVED:
            assert read_model_config(unquantised(tmp_path, config)).warnings == (), name
        else:
            with pytest.raises(StartupError, match="of type '"):
                read_model_config(unquantised(tmp_path, config))


def test_the_planner_counts_active_parameters(tmp_path, capsys):
    """Mixtral 8x7B has 46.7 billion, of which a token uses 12.9."""
    sizes = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336}
    sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 32768}
    plans = {}
    for family in ("mixtral", "mistral"):
        unquantised(tmp_path, sizes | {"model_type": family, "sliding_window": None})
        flags = ["--hardware", "h100", "--tensor-parallel-size", "2", "--json"]
        assert main(["plan", str(tmp_path), *flags]) == 0
        plans[family] = json.loads(capsys.readouterr().out)
    experts, dense = plans["mixtral"], plans["mistral"]
    assert experts["parameters"] == pytest.approx(46.7e9, rel=0.002)
    assert experts["active_parameters"] == pytest.approx(12.9e9, rel=0.002)
    assert dense["parameters"] == dense["active_parameters"]
    assert 1.3 < experts["decode_ms"] / dense["decode_ms"] < 12.9 / 7.2


@pytest.mark.parametrize(
    "name",
    [
        "glm4-moe",
        "deepseek-v2",
        "gpt-oss",
        "gemma4-experts",
        "gemma4-per-layer",
        "qwen3.5-moe",
        "lfm2",
    ],
)
def test_any_value_under_any_key_is_read_or_refused(tmp_path, name):
    config, refused = TINY | CASES[name], 0
    for key in [*config, *FAMILIES[config["model_type"]].defaults, "per_layer_config"]:
        for value in (None, -1, 0, 1.5, "x", [], [[]], {"0": 1}, True, 10**9):
            try:
                Parameters.of(read_model_config(unquantised(tmp_path, config | {key: value})))
            except StartupError:
                refused += 1
    assert refused > 100


def test_dual_chunk_attention_ends_the_context_where_it_would_begin(tiny_model, tmp_path, caplog):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    chunks = {"chunk_size": 512, "local_size": 64, "original_max_position_embeddings": 1024}
    edit(folder / "config.json", dual_chunk_attention_config=chunks)
    with caplog.at_level(logging.WARNING, "ringserve"):
        assert load(folder).model_config.max_positions == 512
    (message,) = caplog.messages
    assert "dual_chunk_attention_config" in message and "512 tokens" in message


def test_keys_that_nothing_reads_are_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    rope = {"rope_type": "default", "rope_theta": 1e4, "short_mscale": 1.2}
    edit(folder / "config.json", scale_depth=1.4, logits_scaling=8, rope_parameters=rope, off=False)
    (warning,) = read_model_config(folder).warnings
    assert warning.startswith("Ignoring scale_depth, logits_scaling, short_mscale in")


def test_a_stored_head_outranks_a_config_that_ties_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit(folder / "config.json", tie_word_embeddings=True)
    assert scores(load(folder)) == scores(load(tiny_model))


def test_layers_that_share_keys_stay_in_one_stage(tmp_path):
    message = refusal(save_tiny(tmp_path, "gemma4-per-layer"), pipeline_parallel_size=4)
    assert "more than the 3 stages" in message


@pytest.mark.parametrize("name", CASES)
def test_dummy_weights(tmp_path, name):
    folder = unquantised(tmp_path, TINY | CASES[name])
    assert np.isfinite(scores(load(folder, load_format="dummy", quantization="fp8"))).all()
