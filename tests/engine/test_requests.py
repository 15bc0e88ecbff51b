"""Ordinary and windowed requests on the engine, without a server."""

import itertools
import shutil
import subprocess
import sys
import threading

import pytest

from ringserve.core.penalties import SeenTokens
from ringserve.errors import EngineError, OverloadedError, RequestError
from ringserve.frontend.output_queue import MAX_UNREAD_BYTES
from ringserve.request import SamplingParams
from tests.support.engines import Driver, greedy, pool_bytes, random_ids, running, scored, submit
from tests.support.server import wait_until

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of the tiny model in float32


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(tiny_model, max_model_len=512) as engine:
        yield engine


def sampled(seed, max_tokens=40, **params):
    return greedy(max_tokens, temperature=1.0, seed=seed, logprobs=0, **params)


CASES = [
    (random_ids(30 + 25 * seed, seed % 2), sampled(seed, window=40 if seed == 3 else None))
    for seed in range(8)
]


@pytest.fixture(scope="module")
def alone(engine):
    return [scored(submit(engine, prompt, params)) for prompt, params in CASES]


@pytest.mark.parametrize(
    ("flags", "counter"),
    [
        ({}, None),
        ({"max_num_batched_tokens": 7}, None),
        ({"threads": 2}, None),
        ({"max_model_len": 256, "kv_cache_memory_bytes": 600 * TOKEN_BYTES}, "preemptions"),
        ({"enable_prefix_caching": True, "max_num_seqs": 2}, "prefix_cache_hits"),
    ],
    ids=["neighbours", "chunking", "threads", "preemption", "prefix hits"],
)
def test_a_request_gives_the_same_bits_under_any_load(tiny_model, alone, flags, counter):
    with running(tiny_model, **flags) as engine:
        generations = [submit(engine, prompt, params) for prompt, params in CASES]
        assert [scored(generation) for generation in generations] == alone
        assert counter is None or getattr(engine.stats(), counter) > 0


def test_each_choice_is_the_request_with_its_own_seed(engine):
    prompt = random_ids(70)
    deltas = list(submit(engine, prompt, sampled(5, n=3)))
    assert sorted(d.index for d in deltas if d.finish_reason) == [0, 1, 2]
    for index in range(3):
        assert scored(deltas, index) == scored(submit(engine, prompt, sampled(5 + index)))


def test_the_seed_flag_repeats_unseeded_requests(tiny_model):
    runs = []
    for seed in (1, 1, 2):
        with running(tiny_model, seed=seed) as engine:
            runs.append(scored(submit(engine, [5], sampled(None))))
    assert runs[0] == runs[1] != runs[2]


def test_a_stop_token_waits_for_min_tokens(engine):
    params = greedy(20, ignore_eos=False, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=3)
    deltas = list(submit(engine, [5], params))
    assert [token_id == 9 for token_id, _ in scored(deltas)] == [False] * 3 + [True]
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason, deltas[-1].text) == ("stop", 9, "")


def test_penalties_count_only_the_window():
    seen, tokens = SeenTokens([1, 2], horizon=10), [1, 2]
    for token in random_ids(500):
        seen.add(token % 13)
        tokens.append(token % 13)
        assert sorted(seen.ids) == sorted(set(tokens[-10:]))
        output = tokens[2:][-10:]
        assert list(seen.output_counts) == [output.count(each) for each in seen.ids]


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        ([], greedy(1), "empty"),
        ([384], greedy(1), "0 to 383"),
        ([-1], greedy(1), "0 to 383"),
        ([1 << 70], greedy(1), "0 to 383"),
        ([5], greedy(1, logit_bias={999: 1}), "logit_bias"),
        ([5] * 500, greedy(13), "512.*`window`.*--roll-context"),
        ([5], greedy(1, window=8189), "trained context of 8192"),
        ([5], greedy(1, attention_sinks=2), "needs `window`"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_works(engine, prompt, params, words):
    with pytest.raises(RequestError, match=words):
        submit(engine, prompt, params)
    assert len(scored(submit(engine, [5] * 500, greedy(12)))) == 12


def test_a_window_lifts_the_length_limit_and_reports_evictions(engine):
    deltas = list(submit(engine, random_ids(900), greedy(600, window=100), pinned_tokens=20))
    assert len(scored(deltas)) == 600
    assert deltas[-1].evicted_tokens == 1500 - 100 - 20
    assert len(scored(submit(engine, [5], greedy(None, window=30)))) == 30


def test_roll_context_gives_a_window_only_to_what_would_not_fit(tiny_model):
    with running(tiny_model, max_model_len=128, roll_context=True) as engine:
        assert not list(submit(engine, [5] * 100, greedy(28)))[-1].evicted_tokens
        *_, last = submit(engine, [5] * 300, greedy(20), pinned_tokens=290)
        assert (last.finish_reason, last.evicted_tokens) == ("length", 320 - 128)


def test_an_unread_request_pauses_and_gives_up_its_place(tiny_model):
    with running(tiny_model, max_num_seqs=1) as engine:
        unread = submit(engine, [5], greedy(1 << 40, window=8))
        assert len(scored(submit(engine, [6], greedy(5)))) == 5
        assert engine.stats().generation_tokens <= MAX_UNREAD_BYTES // 800 + 10
        assert len(list(itertools.islice(unread, 2000))) == 2000


def test_the_queue_has_a_limit(tiny_model):
    with running(tiny_model, max_num_queued_reqs=2) as engine:
        endless = submit(engine, [5], greedy(1 << 40, window=8, n=2))
        with pytest.raises(OverloadedError, match="--max-num-queued-reqs"):
            submit(engine, [5], greedy(1))
        endless.cancel()
        assert not list(endless)
        assert scored(submit(engine, [5], greedy(1)))


def test_blocks_are_zeroed_when_freed_erased_or_expired(tiny_model):
    flags = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 20}
    with running(tiny_model, **flags, enable_prefix_caching=True) as engine:
        list(submit(engine, random_ids(100), greedy(3), owner="a"))
        engine.erase_prefixes("b").result()
        assert any(pool_bytes(engine))
        engine.erase_prefixes("a").result()
        assert not any(pool_bytes(engine))
    for more in ({}, {"enable_prefix_caching": True, "prefix_cache_ttl": 0.05}):
        with running(tiny_model, **flags, **more) as engine:
            list(submit(engine, random_ids(100), greedy(3)))
            wait_until(lambda: not any(pool_bytes(engine)))


def test_a_request_that_can_choose_no_token_fails_alone(engine, alone):
    neighbour = submit(engine, *CASES[0])
    nothing = SamplingParams(min_tokens=1, stop_token_ids=list(range(384)))
    with pytest.raises(EngineError, match="No token could be chosen"):
        list(submit(engine, [5], nothing))
    assert scored(neighbour) == alone[0]


def test_a_failed_engine_says_so_without_repeating_the_exception(tiny_model, caplog):
    secret = "a user's" + " words"

    def fail(step):
        raise RuntimeError(secret)

    with running(tiny_model) as engine:
        engine.runner.submit = fail
        with pytest.raises(EngineError, match="RuntimeError") as failure:
            list(submit(engine, [5], greedy(1)))
        assert not engine.healthy
        assert secret not in str(failure.value) + caplog.text
        with pytest.raises(EngineError):
            submit(engine, [5], greedy(1))


def test_an_engine_is_unhealthy_while_it_is_stuck_in_a_step(tiny_model):
    with running(tiny_model, step_timeout=0.5) as engine:
        release, collect = threading.Event(), engine.runner.collect
        engine.runner.collect = lambda: release.wait() and collect()
        generation = submit(engine, [5], greedy(1))
        wait_until(lambda: not engine.healthy)
        release.set()
        assert len(scored(generation)) == 1
        wait_until(lambda: engine.healthy)


def test_a_busy_engine_wipes_what_an_ended_request_left_in_its_scratch(tiny_model):
    with running(tiny_model) as engine, Driver(engine, window=16) as stream:
        wiped = threading.Event()
        stream.do("append", token_ids=[5])
        target = stream.send("generate", params=greedy(None))
        stream.replies.get(timeout=300)
        engine.runner.wipe_scratch = wiped.set
        list(submit(engine, [5], greedy(1)))
        assert wiped.wait(120)
        stream.stream.cancel(target)


def test_the_engine_imports_without_the_servers_packages_or_torch():
    code = "import sys, ringserve.frontend.engine, ringserve.core.engine_core; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"fastapi", "uvicorn", "pydantic", "websockets", "prometheus_client", "llguidance"}
    assert not {*heavy, "torch", "transformers", "rich", "huggingface_hub"} & set(loaded)


def test_hf_overrides_replace_keys_of_the_config(tiny_model):
    replies = []
    for overrides in ({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}):
        with running(
            tiny_model, hf_overrides=overrides | {"max_position_embeddings": 99}
        ) as engine:
            assert engine.max_model_len == 99
            replies.append(scored(submit(engine, random_ids(50), greedy(2, logprobs=0))))
    assert replies[0] != replies[1]


def test_a_model_is_found_in_the_download_dir(tiny_model, tmp_path):
    cached, commit = tmp_path / "models--owner--tiny", "0" * 40
    shutil.copytree(tiny_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with running("owner/tiny", download_dir=str(tmp_path)) as engine:
        assert engine.ready.model_folder.startswith(str(tmp_path))
