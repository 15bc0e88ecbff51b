"""A request that goes on from a kept ring has the bits of one that computes everything."""

import random

import pytest

from ringserve.request import Request
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import greedy, pool_bytes, random_ids, running, submit
from tests.support.server import wait_until

SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 2 << 20}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def run(engine, prompt, max_tokens=5, window=40, n=1, **fields):
    """Each choice's scored tokens, and the number of the prompt's tokens that were cached."""
    params = greedy(max_tokens, window=window, logprobs=0, n=n)
    deltas = list(submit(engine, prompt, params, **{"pinned_tokens": 9} | fields))
    tokens = [(d.index, t.token_id, t.logprob) for d in deltas for t in d.tokens]
    return sorted(tokens, key=lambda token: token[0]), min(d.cached_tokens for d in deltas)


def ids(reply):
    return [token_id for index, token_id, _ in reply if index == 0]


@pytest.fixture(scope="module")
def sliding_model(tmp_path_factory):
    return tiny_checkpoint(
        tmp_path_factory.mktemp("sliding"), "gemma2", sliding_window=24, head_dim=16
    )


@pytest.mark.parametrize(
    ("model", "flags"),
    [("tiny_model", {}), ("tiny_model", {"speculative_config": NGRAM}), ("sliding_model", {})],
)
def test_any_edit_of_a_conversation_has_the_bits_of_a_cold_request(request, model, flags):
    model, rng = request.getfixturevalue(model), random.Random(5)
    with (
        running(model, **SMALL, **flags, enable_prefix_caching=True) as warm,
        running(model, **SMALL) as cold,
    ):
        chats, hits = [random_ids(20, seed) for seed in range(2)], 0
        for turn in range(40):
            chat = rng.choice(chats)
            dropped = rng.choice([0, 0, 0, 3, 40, 200, 700, 1100])
            del chat[max(12, len(chat) - dropped) :]
            if rng.random() < 0.1:  # a change that left the window long ago still counts
                chat[10] = rng.randrange(3, 384)
            chat += random_ids(rng.choice([1, 30, 400, 900]), turn)
            asked = {"max_tokens": rng.choice([1, 6, 30]), "n": rng.choice([1, 1, 2])}
            reply, cached = run(warm, chat, **asked)
            assert reply == run(cold, chat, **asked)[0]
            chat += ids(reply)
            hits += cached > 100
        assert hits > 10


def test_each_turn_costs_its_new_tokens_even_beside_chats_that_begin_alike(tiny_model):
    with running(tiny_model, enable_prefix_caching=True) as engine:
        chats = [random_ids(30) + random_ids(20, seed) for seed in (1, 2)]
        for turn in range(16):
            for chat in chats:
                known = len(chat) - 1
                chat += random_ids(200, turn)
                reply, cached = run(engine, chat)
                assert cached == known or turn == 0
                chat += ids(reply)
        for other in ({"owner": "b"}, {"cache_salt": "b"}, {"connection": "b"}, {"window": 41}):
            assert run(engine, chats[0], **other)[1] == 0
        scoring = greedy(1, window=40, prompt_logprobs=0)
        deltas = list(submit(engine, chats[0], scoring, pinned_tokens=9))
        assert sum(len(delta.prompt_scores) for delta in deltas) == len(chats[0]) - 1


@pytest.mark.parametrize("model", ["tiny_model", "sliding_model"])
def test_the_turn_that_outgrows_the_context_starts_from_the_turn_before(request, model):
    model, chat = request.getfixturevalue(model), random_ids(30)
    flags = SMALL | {"roll_context": True}
    with (
        running(model, **flags, enable_prefix_caching=True) as warm,
        running(model, **flags) as cold,
    ):
        for turn in range(10):
            known = len(chat)
            chat += random_ids(40, turn)
            reply, cached = run(warm, chat, window=None)
            assert reply == run(cold, chat, window=None)[0]
            assert cached >= known - 32
            chat += ids(reply)


def test_a_turn_that_interrupts_a_running_reply_copies_its_ring(tiny_model):
    chat = random_ids(3000)
    with running(tiny_model, enable_prefix_caching=True) as warm, running(tiny_model) as cold:
        params = greedy(900, window=40)
        abandoned = warm.submit(Request(prompt_token_ids=chat, params=params, pinned_tokens=9))
        heard = [token.token_id for delta in abandoned.read() for token in delta.tokens][:1]
        reply, cached = run(warm, chat + heard + [7, 8, 9])
        assert cached >= len(chat) and reply == run(cold, chat + heard + [7, 8, 9])[0]
        assert list(abandoned)[-1].finish_reason == "length"


def test_kept_rings_give_way_oldest_first(tiny_model):
    with running(tiny_model, **SMALL, enable_prefix_caching=True) as engine:
        chats = [random_ids(60, seed) for seed in range(30)]
        for chat in chats:
            run(engine, chat)
        assert engine.stats().used_blocks == 0
        assert (run(engine, chats[-1])[1], run(engine, chats[0])[1]) == (59, 0)


def test_kept_rings_are_zeroed_when_erased_or_expired(tiny_model):
    with running(tiny_model, **SMALL, enable_prefix_caching=True) as engine:
        run(engine, random_ids(100), owner="a", user="one")
        engine.erase_prefixes("b").result()
        engine.erase_prefixes("a", "two").result()
        assert any(pool_bytes(engine))
        engine.erase_prefixes("a", "one").result()
        assert not any(pool_bytes(engine))
    with running(tiny_model, **SMALL, enable_prefix_caching=True, prefix_cache_ttl=0.05) as engine:
        run(engine, random_ids(100))
        wait_until(lambda: not any(pool_bytes(engine)))


def test_a_connection_keeps_its_ring_without_the_flag_until_it_is_erased(tiny_model):
    with running(tiny_model, **SMALL, prefix_cache_ttl=0) as engine:
        assert [run(engine, random_ids(100))[1] for _ in range(2)] == [0, 0]
        assert [run(engine, random_ids(100), connection="c")[1] for _ in range(2)] == [0, 99]
        engine.erase_prefixes("", connection="d").result()
        assert any(pool_bytes(engine))
        engine.erase_prefixes("", connection="c").result()
        assert not any(pool_bytes(engine))
