"""What streams and requests promise holds for hybrid models too, bit for bit."""

import functools
import random
import threading

import pytest

from ringserve.core.draft_model.policy import DraftCosts
from tests.engine.test_chat_streams import CALL, PROBE, assert_holds, forcing_replies, saying
from tests.engine.test_kept_rings import ids, run
from tests.models.families import save_tiny
from tests.support.engines import Driver, greedy, pool_bytes, random_ids, running, scored, submit
from tests.support.server import wait_until
from tests.text.styles import CLOCK, QWEN3, say

SMALL = {"max_model_len": 1024, "kv_cache_memory_bytes": 4 << 20}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}
FEW_TOKENS = dict.fromkeys((5, 6, 7), 100.0)  # so that drafts are right now and then


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def plain(model):
    with running(model("qwen3.5"), **SMALL) as engine:
        yield engine


def is_wiped(engine):
    return not pool_bytes(engine).strip(b"\0")


class Mirror:
    """Drives a stream, and notes the appends and unpins that would give the same contents."""

    def __init__(self, stream, rng):
        self.stream, self.rng = stream, rng
        self.history = []  # of (token, the id of its pin or None), and the ids of unpinned pins
        self.pins = []

    def append(self, count, pin=False):
        tokens = random_ids(count, self.rng.random())
        command = self.stream.send("append", token_ids=tokens, pin=pin)
        self.history += [(token, command if pin else None) for token in tokens]
        self.pins += [command] * pin

    def unpin(self):
        if self.pins:
            self.history.append(self.pins.pop(0))
            self.stream.send("unpin", target=self.history[-1])

    def reply(self, count):
        rng, ending = self.rng, self.rng.choice(["length", "stop", "cancel"])
        stops = {"stop_token_ids": [7], "min_tokens": count // 2} if ending == "stop" else {}
        params = greedy(count, logit_bias=FEW_TOKENS, temperature=1, seed=count, **stops)
        command = self.stream.send("generate", params=params)
        if ending == "cancel":
            self.stream.send("cancel", target=command)
        frames = [each for each in self.stream.until(command) if each["id"] == command]
        length = frames[-1]["position"] - sum(isinstance(each, tuple) for each in self.history)
        start = len(self.history)
        self.history += [(each["token_id"], None) for each in frames[:length]]
        kept = length
        for _ in range(rng.randrange(3) if frames[:-1] else 0):
            if rng.random() < 0.5:
                self.unpin()
            if rng.random() < 0.3:
                self.stream.send("ask", params=greedy(3), text="So?")
            kept = max(kept - rng.choice([1, 2, 30, 256]), length - 256, 0)
            assert self.stream.do("rewind", keep_tokens=kept)["type"] == "rewound"
            later = self.history[start + kept :]
            self.history[start + kept :] = [each for each in later if not isinstance(each, tuple)]

    def copy_to(self, other):
        commands, tokens, pin = {}, [], None
        for entry in [*self.history, None]:
            if tokens and (not isinstance(entry, tuple) or entry[1] != pin):
                commands[pin] = other.send("append", token_ids=tokens, pin=pin is not None)
                tokens = []
            if isinstance(entry, tuple):
                tokens, pin = [*tokens, entry[0]], entry[1]
            elif entry is not None:
                other.send("unpin", target=commands[entry])


@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        ("qwen3.5", {"threads": 2}, {}),  # with two threads, steps run ahead
        ("qwen3.5", NGRAM | {"max_num_batched_tokens": 23}, {"window": 128, "archive": 32}),
        pytest.param("lfm2", NGRAM | {"threads": 2}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_stream_is_as_if_only_what_it_kept_had_been_appended(model, name, flags, options):
    options = {"window": 40, "pin_budget": 64} | options
    with running(model(name), **SMALL, **flags) as engine:
        for seed in range(3):
            rng = random.Random(seed)
            with Driver(engine, **options) as stream, Driver(engine, **options) as straight:
                mirror = Mirror(stream, rng)
                for _ in range(5):
                    mirror.append(rng.choice([1, 9]), pin=True)
                    if rng.random() < 0.5:  # the append goes on beside it
                        stream.send("ask", params=greedy(20), text="What now?")
                    mirror.append(rng.choice([1, 2, 70]))
                    mirror.reply(rng.choice([1, 8, 257, 600]))
                mirror.copy_to(straight)
                assert stream.score(PROBE) == straight.score(PROBE), seed
        if "speculative_config" in flags:
            assert 0 < engine.stats().drafted_tokens_kept < engine.stats().drafted_tokens
        wait_until(lambda: is_wiped(engine))


def answer(frames):
    return [(each["token_id"], each["logprob"]) for each in frames if each["type"] == "token"]


def test_an_ask_that_is_preempted_after_appends_answers_as_if_alone(plain, monkeypatch):
    context, params = random_ids(90), greedy(40, logprobs=0)
    with Driver(plain, window=40) as stream:
        stream.do("append", token_ids=context)
        alone = answer(stream.generate(params, question="Why?"))
        stream.do("append", text="Why?")
        generated = answer(stream.generate(params))
    assert [logprob for _, logprob in alone] == pytest.approx([p for _, p in generated], abs=1e-4)

    scheduler, preempted = plain.client.core.scheduler, []
    commit = scheduler.commit

    def preempting(batch, attention):
        commit(batch, attention)
        for ask in [each for each in scheduler.running if each.parent and not preempted]:
            if ask.parent.num_computed > ask.memory.origin:
                preempted.append(scheduler._preempt(ask))

    monkeypatch.setattr(scheduler, "commit", preempting)
    with Driver(plain, window=40) as stream:
        stream.do("append", token_ids=context)
        sent = threading.Event()
        plain.client.core.call_soon(sent.wait)  # so that the ask cannot end before the append
        ask = stream.send("ask", params=params, text="Why?")
        stream.send("append", token_ids=random_ids(30))
        sent.set()
        assert answer(stream.until(ask)) == alone and preempted


@pytest.mark.parametrize("flags", [{"threads": 2}, NGRAM])
def test_requests_in_a_crowded_pool_have_the_bits_of_one_alone(model, plain, flags):
    params = greedy(150, logprobs=0, logit_bias=FEW_TOKENS, temperature=1, seed=1, n=2)
    prompts = [random_ids(length) for length in (1, 2, 40, 75)]
    tight = {"max_model_len": 256, "kv_cache_memory_bytes": 220 << 10, "max_num_batched_tokens": 31}
    with running(model("qwen3.5"), **tight, **flags) as engine:
        generations = [submit(engine, prompt, params) for prompt in prompts]
        for prompt, generation in zip(prompts, generations, strict=True):
            assert scored(generation, 1) == scored(submit(plain, prompt, params), 1)
        assert engine.stats().preemptions
        wait_until(lambda: is_wiped(engine))


@pytest.mark.parametrize("draft", ["qwen3.5", "lfm2", "qwen3"])
def test_a_draft_model_of_either_kind_changes_no_bit(model, plain, monkeypatch, draft):
    def converse(engine):
        params = greedy(40, logprobs=0, logit_bias=FEW_TOKENS, temperature=1, seed=3)
        with Driver(engine, window=64) as stream:
            stream.do("append", token_ids=random_ids(50))
            frames = stream.generate(params) + stream.generate(params, question="And?")
            stream.do("rewind", keep_tokens=9)
            return answer(frames + stream.generate(params))

    monkeypatch.setattr(DraftCosts, "in_tokens", lambda *_: (0.0, 0.0))
    config = {"model": str(model(draft)), "num_speculative_tokens": 5, "quantization": "none"}
    with running(model("qwen3.5"), **SMALL, speculative_config=config) as engine:
        assert converse(engine) == converse(plain)
        stats = engine.stats()
    assert stats.drafted_tokens_kept > (0.8 * stats.drafted_tokens if draft == "qwen3.5" else 0)


def test_a_chat_stream_drops_reasoning_from_further_back_than_a_rewind(model, monkeypatch):
    flags = {"chat_template": QWEN3, "reasoning_parser": "qwen3"}
    with running(model("qwen3.5"), **SMALL, **flags) as engine:
        forcing_replies(engine, monkeypatch)
        with Driver(engine, format="chat", window=2048, tools=[CLOCK]) as stream:
            stream.do("append", text="Hi")
            stream.do("append", text="<think>\nwell\n</think>\n\nHello", role="assistant")
            stream.do("append", text="Time")
            *frames, done = saying(stream, "hm " * 250, CALL)
            assert done["usage"]["completion_tokens"] > 512
            [call] = [frame for frame in frames if frame["type"] == "tool_call"]
            stream.do("append", text="noon", role="tool", tool_call_id=call["tool_call_id"])
            saying(stream, "so", "Noon")
            stream.do("append", text="Thanks")
            called = {"id": "a", "function": {"name": "clock", "arguments": "{}"}}
            messages = [
                *(say("user", "Hi"), say("assistant", "Hello"), say("user", "Time")),
                *(say("assistant", "", tool_calls=[called]), say("tool", "noon")),
                *(say("assistant", "Noon"), say("user", "Thanks")),
            ]
            assert_holds(engine, stream, messages, [CLOCK])


@pytest.mark.parametrize("window", [40, None])
def test_a_cached_conversation_has_the_bits_of_a_cold_one(model, plain, window):
    rng = random.Random(2)
    with running(model("qwen3.5"), **SMALL, **NGRAM, enable_prefix_caching=True) as warm:
        chat = random_ids(50)
        for turn in range(12):
            prompt_length = len(chat)
            reply, _ = run(warm, chat, 12, window)
            # The next turn keeps the reply, or rewrites it with the end of its prompt, or edits.
            dropped = rng.choice([0, 0, 5, 12 + 8, 12 + 30])
            chat = (chat + ids(reply))[: -dropped or None] + random_ids(40, turn)
            reply, cached = run(warm, chat, 3, window, n=2)
            assert reply == run(plain, chat, 3, window, n=2)[0]
            assert cached >= prompt_length - 8 - 15 or dropped > 12 + 8
        warm.erase_prefixes("").result()
        wait_until(lambda: is_wiped(warm))


def test_a_state_is_saved_where_prompts_part(model, plain):
    system = random_ids(100)
    with running(model("qwen3.5"), **SMALL, enable_prefix_caching=True) as warm:
        for seed, expected in enumerate((0, 0, 96, 96)):
            prompt = system + random_ids(60, seed + 1)
            assert run(warm, prompt, window=None) == (run(plain, prompt, window=None)[0], expected)
        assert run(warm, prompt, window=None, owner="another")[1] == 0
        # The turn that outgrows the context goes on from the saved state too.
        assert run(warm, prompt * 2, window=200) == (run(plain, prompt * 2, window=200)[0], 144)
