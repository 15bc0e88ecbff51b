import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.cli.main import main
from ringserve.client import connect
from ringserve.config import EngineConfig
from ringserve.errors import OverloadedError
from ringserve.models.checkpoint import resolve_model
from ringserve.models.parameters import Parameters, key_costs
from ringserve.planner.drawing import curves, sample_pool
from ringserve.planner.node import NodeSetup, plan_node
from ringserve.planner.plan import Demand, Plan
from ringserve.planner.shape import built_in_shape, find_shape
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.engines import Driver, running

HERE = ("--memory-bandwidth", 40, "--threads", 1)
LATENT = {"kv_lora_rank": 128, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64}
LATENT |= {"hidden_size": 256, "q_lora_rank": 128, "num_key_value_heads": 4}


@pytest.fixture
def plan(capsys):
    def run(*flags):
        assert main(["plan", *map(str, flags), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def test_bytes_per_stream_equal_the_running_servers(plan, server):
    flags = (SMOL, *HERE, "--quantization", "int8", "--kv-cache-dtype", "int8")
    for form in ("raw", "chat"):
        with connect(server.ws_url, format=form) as stream:
            assert plan(*flags)["kv_bytes_per_stream"] == stream.info.kv_bytes
    with connect(server.ws_url, window=300, pin_budget=40, system="Be brief. " * 20) as stream:
        shape = ("--window", 300, "--pin-budget", 40, "--system-prompt-tokens", stream.position)
        assert plan(*flags, *shape)["kv_bytes_per_stream"] == stream.info.kv_bytes


@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("llama", {}, {"window": 100, "attention_sinks": 40, "block_size": 32, "dtype": "float16"}),
        ("llama", {"max_position_embeddings": 700}, {"kv_cache_dtype": "int8"}),
        ("gemma2", {"head_dim": 32, "sliding_window": 64}, {"window": 500, "quantization": "int8"}),
        ("deepseek_v3", LATENT, {"window": 100, "quantization": "fp8", "kv_cache_dtype": "int8"}),
    ],
)
def test_as_many_streams_open_as_the_plan_says(plan, tmp_path, family, config, flags):
    model = tiny_checkpoint(tmp_path / "model", family, **config)
    flags |= {"kv_cache_memory_bytes": 4 << 20, "max_model_len": 600}
    (tmp_path / "shape").mkdir()
    planned = plan(shutil.copy(model / "config.json", tmp_path / "shape"), *HERE, *as_flags(flags))
    with running(model, **flags) as engine:
        streams = [Driver(engine).stream for _ in range(planned["max_streams"])]
        assert streams[0].shape["kv_bytes"] == planned["kv_bytes_per_stream"]
        assert streams[0].shape["window"] == planned["window"]
        with pytest.raises(OverloadedError):
            Driver(engine)
        assert planned["weight_bytes"] == pytest.approx(engine.runner.weight_bytes, rel=0.03)


def test_built_in_shapes_are_the_real_ones(plan):
    real = find_shape(str(resolve_model(SMOL, weights=False)))
    built_in = built_in_shape("smollm2-135m")
    assert Parameters.of(built_in) == Parameters.of(real)
    assert key_costs(built_in, "int8") == key_costs(real, "int8")
    for name, billions in [
        ("Llama 8B", 8.03),
        ("llama-3.1-70b-instruct", 70.55),
        ("llama1b", 1.24),
        ("Sarvam 30B", 32.15),
        ("sarvam105b", 106.03),
    ]:
        assert plan(name, "--hardware", "h100")["weight_bytes"] / 2e9 == pytest.approx(
            billions, 5e-3
        )


def test_sarvam_105b_in_fp8_fits_eight_gpus_with_a_cache_of_latents(plan):
    planned = plan("sarvam-105b", "--hardware", "h100", "--quantization", "fp8", "-tp", 8)
    assert planned["kv_bytes_per_stream"] == (4096 + 272 + 288) * 32 * (512 + 64) * 2
    # Every rank holds the whole cache, so the pool is what one GPU has left.
    assert 50e9 < planned["pool_bytes"] < 80e9 - planned["weight_bytes"] / 8


def test_a_saving_names_its_length_and_a_preset_is_an_estimate(plan, capsys):
    planned = plan("llama-70b", "--hardware", "h100")
    assert planned["saving"]["attended"] == pytest.approx(0.92) and planned["estimate"]
    assert planned["kv_bytes_per_stream"] == (4096 + 272 + 288) * 80 * 8 * 128 * 2 * 2
    assert not plan("smollm2-135m", *HERE)["estimate"]
    main(["plan", "llama-70b", "--hardware", "h100"])
    text = capsys.readouterr().out
    assert "A 4,100-token ring saves 92% at 51,250 tokens" in text and "estimates" in text
    main(["plan", "llama-70b", "--hardware", "h100", "--stream-length", "1000"])
    assert "saves 0% at 1,000 tokens" in capsys.readouterr().out


def test_time_follows_bandwidth_formats_and_parallelism(plan):
    def decode_ms(*flags):
        return plan("llama-8b", "--hardware", "h100", "-tp", 1, *flags)["decode_ms"]

    floor = (15.01e9 + 4100 * 131072) / 3350e6  # all weights but the embedding, and the ring
    assert floor < decode_ms() < 2 * floor
    assert decode_ms("--memory-bandwidth", 335) == pytest.approx(9 * decode_ms(), rel=0.05)
    assert decode_ms("-q", "fp8") < 0.65 * decode_ms()
    assert decode_ms("-tp", 4) < decode_ms() < decode_ms("-pp", 4)


def test_replicated_kv_heads_take_room(plan):
    def pool_bytes(ranks):
        flags = ("--hardware", "h100", "-tp", ranks, "--gpus-per-node", ranks)
        return plan("llama-8b", *flags)["pool_bytes"]

    assert pool_bytes(16) < 1.05 * pool_bytes(8)


def test_costs_follow_from_the_nodes(plan):
    flags = ("llama-70b", "--hardware", "h100", "--streams", 1000)
    bought = plan(*flags, "--node-price", "2.4 crore", "--running-cost", "20 lakh/year")
    nodes, others, cost = bought["nodes"], bought["unbounded"]["nodes"], bought["cost"]
    assert (nodes - 1) * bought["streams_per_node"] < 1000 <= nodes * bought["streams_per_node"]
    assert (cost["currency"], cost["yearly"]) == ("INR", nodes * 1e7)
    assert cost["yearly_saving_per_node"] == (others - nodes) * 1e7 / nodes
    assert cost["payback_months"] == pytest.approx(12 * 2.4 * nodes / (others - nodes))
    rented = plan(*flags, "--node-price", "$10/hour", "--switching-cost", "87,600")["cost"]
    assert (rented["currency"], rented["yearly"]) == ("USD", nodes * 87_600)
    assert rented["payback_months"] == pytest.approx(12 / (others - nodes))
    endless = plan(*flags, "--node-price", "1 crore", "--stream-length", "100m")
    assert endless["unbounded"]["nodes"] is endless["cost"]["yearly_saving"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("llama-9b", "built-in shape"),
        ("llama-405b --hardware l40s", "8-bit weights"),
        ("llama-8b --hardware h100 -tp 8 -pp 2", "--gpus-per-node"),
        ("llama-8b --hardware h100 --window 200k", "trained context"),
        ("llama-8b --hardware h100 --streams 5 --stream-rate 5000", "--stream-rate"),
        ("llama-8b --hardware h100 --nodes 3", "no effect"),
        ("llama-8b --hardware h100 --simulate --streams 3", "no effect"),
        ("llama-8b --hardware h100 --currency USD", "needs --node-price"),
        ("llama-8b --hardware h100 --node-price $5 --currency EUR", "different currencies"),
        ("llama-8b --hardware h100 --node-price 5 --running-cost 5", "needs a period"),
        ("smollm2-135m -tp 2", "--hardware"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_a_remedy(capsys, flags, message):
    assert main(["plan", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    model=st.sampled_from(["smollm2-135m", "llama-8b", "llama-70b"]),
    hardware=st.sampled_from(["h100", "h200", "a100", "l40s"]),
    window=st.integers(1, 7000),
    streams=st.integers(1, 10**6),
    length=st.integers(1, 10**9),
)
def test_any_plan_is_consistent(model, hardware, window, streams, length):
    config = EngineConfig(window=window)
    node = plan_node(NodeSetup(config=config, shape=built_in_shape(model), hardware=hardware))
    plan = Plan(node, Demand(streams=streams, stream_length=length))
    json.dumps([plan.as_json(), curves(plan)], allow_nan=False)
    assert plan.ring.max_streams * plan.ring.kv_bytes_per_stream <= node.pool_bytes
    assert plan.streams_on_node <= plan.ring.streams_per_node <= plan.ring.max_streams
    assert plan.ring.full_decode_ms <= 200
    full = plan.out_of_memory_at(1)
    assert plan.unbounded_blocks(full) <= node.capacity.num_blocks < plan.unbounded_blocks(full + 1)
    sample = sample_pool(plan)
    held = [block for table in sample["streams"] for block in table["ring"] + table["kept"]]
    held += sample["request_blocks"]
    assert len(set(held)) == len(held) and max(held) < sample["num_blocks"]


def test_taking_text_in_costs_time(plan):
    flags = ("llama-8b", "--hardware", "h100", "--gpus-per-node", 1, "--stream-rate", 0)
    alone = plan(*flags)["prefill_tokens_per_second"]
    feeds = plan(*flags, "--ingest-rate", alone / 10)
    assert feeds["limited_by"] == "speed"
    assert 10 <= feeds["streams_per_node"] <= 13  # full batches are a little cheaper than one feed
    assert feeds["unbounded"]["streams_per_node"] < feeds["streams_per_node"]
    assert feeds["full_decode_ms"] > 5 * feeds["decode_ms"]
    assert feeds["truncation"] is None  # with no reply, there is nothing to recompute


def test_recall_takes_the_servers_own_bytes_and_can_bound_a_node(plan, server):
    with connect(server.ws_url, recall=100_000) as stream:
        each = stream.info.recall_bytes
    flags = ("llama-8b", "--hardware", "h100", "--gpus-per-node", 1, "--recall", 100_000)
    found = plan(*flags, "--recall-memory-bytes", 3 * each + 1)
    assert (found["recall_bytes_per_stream"], found["recall_bytes_per_node"]) == (each, 3 * each)
    assert (found["streams_per_node"], found["limited_by"]) == (3, "recall's memory")


def test_truncating_recomputes_a_window_for_each_reply(plan):
    flags = ("llama-8b", "--hardware", "h100", "--streams", 9000, "--node-price", "100/year")
    short, long = (plan(*flags, "--reply-tokens", tokens) for tokens in (20, 200))
    cut = short["truncation"]
    assert cut["prefill_tokens_per_second"] == 5 / 20 * 4100
    assert cut["nodes"] > max(short["nodes"], long["truncation"]["nodes"])
    assert cut["yearly_saving"] == 100 * (cut["nodes"] - short["nodes"])
    assert plan(*flags, "--stream-length", 4000)["truncation"] is None
