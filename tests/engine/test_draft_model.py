"""A draft model changes when tokens are computed, and never which."""

import json
import math
import random
import shutil

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ringserve import LLM
from ringserve.core.draft_model.caches import MAX_SEQUENCES
from ringserve.core.draft_model.policy import Acceptance, DraftCosts, StepTimes
from ringserve.core.draft_model.proposer import TRIAL_INTERVAL
from ringserve.errors import StartupError
from ringserve.request import StructuredOutputsParams
from tests.engine.test_lookahead import answers, random_params, transcripts_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import (
    Driver,
    between_steps,
    greedy,
    random_ids,
    running,
    scored,
    submit,
)
from tests.support.server import serve, wait_until


@pytest.fixture(scope="module")
def near_model(tiny_model, tmp_path_factory):
    """The tiny model with noise in its weights, so that it guesses right often but not always."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    rng, path = np.random.default_rng(0), folder / "model.safetensors"
    noisy = {
        name: (values * rng.normal(1, 0.1, values.shape)).astype(np.float32)
        for name, values in load_file(path).items()
    }
    save_file(noisy, path)
    return folder


@pytest.fixture
def free_drafts(monkeypatch):
    """A tiny draft is as slow as a tiny target, so by the clock it would seldom pay."""
    monkeypatch.setattr(DraftCosts, "in_tokens", lambda *_: (0.0, 0.0))


def drafting(model, tokens=4, **fields):
    config = {"method": "draft_model", "model": str(model), "num_speculative_tokens": tokens}
    return {"speculative_config": config | fields}


def draft_blocks(engine):
    """The bytes of each block of the draft's cache that is not zero."""
    proposer = engine.client.core.proposer
    blocks = range(proposer.caches.num_blocks)
    read = between_steps(engine, lambda: [proposer.runner.read_blocks([each]) for each in blocks])
    return [block for block in read if block.strip(b"\0")]


def check_drafts_were_used_and_wiped(engine):
    stats = engine.stats()
    assert 0 < stats.drafted_tokens_kept < stats.drafted_tokens
    wait_until(lambda: not draft_blocks(engine))


@pytest.mark.parametrize("threads", [1, 2])  # with two, steps run ahead while nothing is drafted
def test_requests_get_the_same_bits_under_pressure(tiny_model, near_model, free_drafts, threads):
    rng = random.Random(0)
    cases = [(random_ids(rng.randrange(1, 50), seed), random_params(rng)) for seed in range(30)]
    with running(tiny_model) as engine:
        expected = answers(engine, cases)
        pool = 30 * engine.layout.block_bytes
    tight = {"kv_cache_memory_bytes": pool, "max_model_len": 128, "max_num_batched_tokens": 24}
    flags = drafting(near_model, max_model_len=24) | tight
    with running(tiny_model, enable_prefix_caching=True, threads=threads, **flags) as engine:
        assert answers(engine, cases) == expected
        assert engine.stats().preemptions
        check_drafts_were_used_and_wiped(engine)


def test_streams_get_the_same_bits_through_asks_and_rewinds(tiny_model, near_model, free_drafts):
    with running(tiny_model) as engine:
        expected = transcripts_of(engine)
    with running(tiny_model, **drafting(near_model, max_model_len=40)) as engine:
        assert transcripts_of(engine) == expected
        check_drafts_were_used_and_wiped(engine)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 1, "top_p": 0.9, "seed": 3},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"structured_outputs": StructuredOutputsParams(regex="[a-h]{400}")},
    ],
)
def test_the_target_as_its_own_draft_is_always_right(tiny_model, free_drafts, params):
    """So the draft's cache follows the target's tokens exactly, and samples as the target does."""
    with running(tiny_model, **drafting(tiny_model, quantization="none")) as engine:
        scored(submit(engine, random_ids(300), greedy(40, **params)))
        with Driver(engine, window=1000) as stream:
            for turn in range(3):
                stream.do("append", token_ids=random_ids(50, turn))
                stream.generate(greedy(21, **params), question="Why?")
                stream.generate(greedy(21, **params))
                stream.do("rewind", keep_tokens=7)
        stats = engine.stats()
    assert stats.drafted_at == stats.kept_at and stats.kept_at[3] >= 25


def test_random_commands_on_more_streams_than_rings(tiny_model, near_model, free_drafts):
    def play(engine):
        rng, replies = random.Random(1), []
        windows = [rng.choice([2, 30, 400]) for _ in range(MAX_SEQUENCES + 2)]
        streams = [Driver(engine, window=window) for window in windows]
        for turn in range(120):
            stream = rng.choice(streams[: rng.choice([2, len(streams)])])
            stream.do("append", token_ids=random_ids(rng.choice([1, 20, 300]), turn))
            question = rng.choice([None, "?", "Well? " * 60])
            replies += stream.generate(greedy(rng.choice([2, 5, 14])), question=question)
            if question is None and rng.random() < 0.5:
                replies.append(stream.do("rewind", keep_tokens=1))
        for stream in streams:
            stream.do("close")
        return replies

    with running(tiny_model) as engine:
        expected = play(engine)
    with running(tiny_model, **drafting(near_model, max_model_len=200)) as engine:
        assert play(engine) == expected
        check_drafts_were_used_and_wiped(engine)


def test_an_ask_is_wiped_from_the_ring_of_a_stream_that_stays_open(tiny_model, free_drafts):
    def left_after(question):
        with Driver(engine) as stream:
            stream.do("append", token_ids=random_ids(70))
            stream.generate(greedy(30), question=question)
            wait_until(lambda: len(draft_blocks(engine)) == 5)  # the sinks, and 64 tokens
            return sorted(draft_blocks(engine))

    with running(tiny_model, **drafting(tiny_model)) as engine:
        assert left_after("What is the weather like today?") == left_after("Do prices rise?")


def test_drafting_steps_aside_under_load(tiny_model, free_drafts):
    with running(tiny_model, **drafting(tiny_model)) as engine:
        scored(submit(engine, [5], greedy(20, n=MAX_SEQUENCES + 1)))
        assert not engine.stats().drafted_tokens
        scored(submit(engine, [5], greedy(20, n=MAX_SEQUENCES)))
        assert engine.stats().drafted_tokens


def test_a_draft_that_costs_too_much_is_only_tried_now_and_then(tiny_model, monkeypatch):
    monkeypatch.setattr(DraftCosts, "in_tokens", lambda *_: (1.0, 0.1))
    with running(tiny_model, threads=2, **drafting(tiny_model)) as engine:
        scored(submit(engine, [5], greedy(4 * TRIAL_INTERVAL)))
        assert 4 <= engine.stats().drafted_tokens <= 10


def test_costs_follow_the_measured_times():
    def seconds(tokens):
        return 0.040 + 0.002 * tokens + 0.020 * (tokens > 6)  # a seventh row starts a second tile

    rng, times, costs = random.Random(0), StepTimes(), DraftCosts()
    for step in range(900):
        tokens, pace = rng.randint(1, 8), 1 if step < 300 else 1.5
        times.observe(tokens, 5.0 if step == 100 else pace * seconds(tokens))  # with one stall
        costs.observe_draft(0.006)
        costs.observe_target(tokens, 2, seconds(tokens))
    for tokens in range(1, 9):
        assert times.seconds(tokens) == pytest.approx(1.5 * seconds(tokens), rel=0.01)
    rate = 2 / (0.006 + 0.054)
    assert costs.in_tokens(2, 1) == pytest.approx((0.006 * rate, 0.002 * rate), rel=0.15)
    assert costs.in_tokens(6, 1)[1] == pytest.approx(0.022 * rate, rel=0.15)


def test_acceptance_is_learned_for_each_level_of_confidence():
    acceptance, sure, unsure = Acceptance(), 0.0, math.log(0.1)
    for _ in range(100):
        acceptance.observe(sure, False)
        acceptance.observe(unsure, True)
    assert acceptance.chance(sure) < 0.1 and acceptance.chance(unsure) > 0.9
    assert acceptance.mean == pytest.approx(0.5, abs=0.05)


def test_the_draft_is_counted_in_memory(tiny_model, monkeypatch):
    monkeypatch.setattr("ringserve.execution.worker.memory_limit", lambda: 24 << 20)
    pools = []
    for flags in ({}, drafting(tiny_model)):
        with running(tiny_model, kv_cache_memory_bytes=None, max_model_len=64, **flags) as engine:
            pools.append(engine.capacity.num_blocks * engine.layout.block_bytes)
            proposer = engine.client.core.proposer
    assert pools[1] < pools[0] and proposer.memory_bytes > 4 << 20
    assert "drafts with int8 weights and a window of 1,024" in engine.startup_lines[0]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({"backend": "torch"}, {}),
        pytest.param({"tensor_parallel_size": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, {}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2}, {"draft_tensor_parallel_size": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_llm_drafts_on_other_backends_and_ranks(tiny_model, near_model, free_drafts, flags, fields):
    def generate(**more):
        options = {"threads": 1, "kv_cache_memory_bytes": 8 << 20, "use_tqdm_on_load": False}
        with LLM(str(tiny_model), **options, **flags, **more) as llm:
            outputs = llm.generate(["Hello world", "One two"], greedy(30), use_tqdm=False)
            return [each.outputs[0].token_ids for each in outputs], llm.engine.stats()

    tokens, stats = generate(**drafting(near_model, **fields))
    assert tokens == generate()[0] and stats.drafted_tokens_kept


def test_the_server_counts_guesses_under_vllms_names(tiny_model):
    flags = ["--threads", 1, "--spec-model", tiny_model, "--spec-tokens", 3]
    with serve(*flags, "-sc.quantization", "none", model=tiny_model) as server:
        body = {"prompt": "Hello", "max_tokens": 20, "ignore_eos": True}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()
        text, metrics = httpx.get(f"{server.url}/metrics").text, server.metrics()
    kinds = (
        "draft_tokens",
        "verified_tokens_per_pos",
        "accepted_tokens",
        "accepted_tokens_per_pos",
    )
    (guesses,) = {metrics[f"vllm:spec_decode_num_{kind}_total"] for kind in kinds}
    assert 0 < metrics["vllm:spec_decode_num_drafts_total"] <= guesses
    assert 'position="2"' in text and 'position="3"' not in text


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    larger = tiny_checkpoint(tmp_path / "larger", vocab_size=400)
    renumbered = shutil.copytree(tiny_model, tmp_path / "renumbered")
    spec = json.loads((renumbered / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (renumbered / "tokenizer.json").write_text(json.dumps(spec))
    for draft, cause in ((larger, "400 tokens against 384"), (renumbered, "their tokenizers")):
        with pytest.raises(StartupError, match=f"another vocabulary than the target: {cause}"):
            LLM(str(tiny_model), **drafting(draft))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": None}, "has two methods"),
        ({"model": "./nowhere"}, "For the draft model of --speculative-config: There is no folder"),
        ({"model": 7}, "model must be a string"),
        ({"num_speculative_tokens": 17}, "num_speculative_tokens must be a whole number"),
        ({"quantization": "int3"}, "For the draft model .* int3 is not supported"),
        ({"max_model_len": 0}, "max_model_len must be a whole number"),
        ({"draft_tensor_parallel_size": 2}, "must be 1 or"),
        ({"prompt_lookup_max": 4}, "does not support prompt_lookup_max with the method draft"),
    ],
)
def test_a_bad_field_is_refused_by_name(tiny_model, fields, message):
    config = drafting(tiny_model)["speculative_config"] | fields
    with pytest.raises(StartupError, match=message):
        LLM(str(tiny_model), speculative_config=config)
