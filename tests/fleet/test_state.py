"""A stream that is written out and read back, at any moment, goes on bit for bit."""

import copy
import itertools
import math
import queue
import random
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec import DecodeError, msgpack

from ringserve.errors import RequestError
from ringserve.frontend.streams.saved import SavedStream, read_frame
from ringserve.frontend.streams.stream import StreamProcessor
from ringserve.protocol import wire
from ringserve.protocol.frames import OpenFrame
from ringserve.protocol.parsing import parse
from tests.models.families import save_tiny
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import (
    between_steps,
    greedy,
    pool_bytes,
    random_ids,
    running,
    scored,
    submit,
)
from tests.text.styles import CLOCK, QWEN3

STORED = Path(__file__).with_name("format-1.msgpack")
SMALL = {"kv_cache_memory_bytes": 8 << 20, "max_model_len": 2048}
CHAT = SMALL | {"chat_template": QWEN3, "reasoning_parser": "qwen3"}
WORDS = ["ring", "block", "price", "morning", "sink", "weather", "seven", "naïve", "東京"]
TIMED = ("queued_tokens", "tool_call_id", "time")  # these differ between any two runs


class Traveller:
    """A stream that can move between engines, and its replies by command."""

    def __init__(self, engine, commands, stay=math.inf, **opening):
        """It pauses after `stay` replies on an engine, and a few that were on their way."""
        self.replies, self.moved_in, self.unanswered = {}, set(), len(commands)
        self._stay, self._stopped = stay, threading.Event()
        self.stream = StreamProcessor(engine, OpenFrame(type="open", **opening), self._hear)
        for id, command in enumerate(commands):
            self.stream.submit(*parse(wire.encode(command | {"id": id})))

    def _hear(self, reply):
        self.unanswered -= reply["type"] not in ("token", "tool_call")
        self.replies.setdefault(reply["id"], []).append(_untimed(reply))
        self._stay -= 1
        if not (self._stay and self.unanswered):
            self.stream.pause(True)
            self._stopped.set()

    def wait(self):
        assert self._stopped.wait(120)

    def leave(self):
        """The stream's state as bytes, and the parts of its blocks."""
        self.wait()
        saved = self.stream.save(self.stream.freeze().result())
        parts = [self.stream.read_part(index).result() for index in range(saved.core.num_parts)]
        self.stream.erase().result()
        if (reply := saved.core.reply) and reply.sampler.num_sampled:
            self.moved_in.add("ask" if reply.ask else "generate")
            self.moved_in.update(["grammar"] * bool(reply.sampler.grammar_tokens))
        return msgpack.encode(saved), parts

    def travel(self, engines, rng):
        for engine in itertools.cycle(engines):
            state, parts = self.leave()
            if not self.unanswered:
                return self.replies
            saved = msgpack.decode(state, type=SavedStream)
            self._stay, self._stopped = rng.randint(1, 24), threading.Event()
            self.stream = restored(engine, saved, parts, self._hear)
            self.stream.thaw(paused=False)


def restored(engine, saved, parts, listener):
    opening, sinks = read_frame(saved.opening, OpenFrame), saved.core.sequence.memory.shape.sinks
    stream = StreamProcessor(engine, opening, listener, "", sinks)
    try:
        stream.restore(saved)
        for index, part in enumerate(parts):
            stream.write_part(index, index == len(parts) - 1, part).result()
    except BaseException:
        stream.erase().result()
        raise
    return stream


def _untimed(value):
    if isinstance(value, dict):
        return {key: _untimed(each) for key, each in value.items() if key not in TIMED}
    return list(map(_untimed, value)) if isinstance(value, list) else value


def random_commands(rng, count, is_chat=False):
    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most))) + ".\n"

    def sampling():
        fields = {"seed": rng.randrange(1 << 64), "max_tokens": rng.randint(20, 70), "logprobs": 1}
        return fields | rng.choice(
            [
                {"ignore_eos": True},
                {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 15},
                {"presence_penalty": 1.0, "stop": ["the", "e  ", "on t"], "logit_bias": {"9": 2}},
                {"structured_outputs": {"regex": "([a-e]{3}[0-9]é ){12}"}},
                *[{"tool_choice": "required", "max_tokens": 150}] * is_chat,
            ]
        )

    kinds = [
        lambda: {"type": "append", "text": text(40), "logprobs": rng.random() < 0.5},
        lambda: {"type": "append", "text": text(40)},
        lambda: {"type": "append", "text": text(3), "pin": rng.choice("abc")},
        lambda: {"type": "append", "text": text(5), "role": rng.choice(["tool", "assistant"])},
        lambda: {"type": "unpin", "target": rng.choice("abc")},
        lambda: {"type": "generate", **sampling()},
        lambda: {"type": "generate", **sampling()},
        lambda: {"type": "ask", "text": text(3), **sampling()},
        lambda: {"type": "rewind", "keep_chars": rng.randint(0, 20)},
        lambda: {"type": "append", "txet": "a bad frame waits its turn too"},
    ]
    commands = [kinds[0](), *(rng.choice(kinds)() for _ in range(count))]
    return [*commands, {"type": "append", "token_ids": random_ids(8), "logprobs": True}]


def assert_travels_unchanged(engines, commands, opening, seed=0):
    expected = Traveller(engines[0], commands, **opening).travel(engines, None)
    traveller = Traveller(engines[0], commands, stay=1, **opening)
    assert traveller.travel(engines[::-1], random.Random(seed)) == expected
    for engine in engines:
        assert between_steps(engine, lambda: not engine.client.core.scheduler.pool.references)  # noqa: B023
        assert not pool_bytes(engine).strip(b"\0")
    return traveller.moved_in


@pytest.fixture(scope="module")
def engines(tiny_model):
    with running(tiny_model, **CHAT) as first, running(tiny_model, **CHAT, threads=2) as second:
        yield first, second


@pytest.mark.parametrize(
    "opening",
    [
        {"format": "raw", "window": 48, "pin_budget": 40},
        {"format": "raw", "window": 128, "archive": 32},
        {"format": "chat", "window": 200, "system": "Be brief.", "tools": [CLOCK]},
        {"format": "chat", "window": 160, "recall": 2000},
    ],
    ids=["pins", "archive", "tools", "recall"],
)
def test_a_stream_goes_on_bit_for_bit_wherever_it_is_moved(engines, opening):
    commands = random_commands(random.Random(48), 45, "tools" in opening)
    assert assert_travels_unchanged(engines, commands, opening) == {"ask", "generate", "grammar"}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma3_text", {"kv_cache_dtype": "int8"}),
        ("llama", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        pytest.param("llama", {"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["layer-groups", "speculation", "torch", "tensor-parallel", "pipeline-parallel"],
)
def test_other_layouts_and_ranks(tmp_path, family, flags):
    local = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    model = tiny_checkpoint(tmp_path, family, **local if family != "llama" else {})
    commands = random_commands(random.Random(5), 14)
    if "backend" in flags:  # its bits depend on how a prompt is cut into steps
        commands = [{"type": "append", "token_ids": random_ids(300)}]
        commands += [{"type": "generate", "seed": 1, "max_tokens": 60, "ignore_eos": True}]
    with ExitStack() as stack:
        engine = stack.enter_context(running(model, **SMALL | flags))
        opening = {"format": "raw", "window": 48, "pin_budget": 40}
        assert "generate" in assert_travels_unchanged([engine], commands, opening)


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "sarvam-mla"])
def test_recurrent_states_and_latents_move_too(tmp_path, name):
    with running(save_tiny(tmp_path, name), **SMALL) as engine:
        commands = random_commands(random.Random(48), 30)
        opening = {"format": "raw", "window": 48, "pin_budget": 40}
        assert {"ask", "generate"} <= assert_travels_unchanged([engine], commands, opening)


@pytest.fixture(scope="module")
def in_mid_reply(engines):
    """A stream with something of everything, as it left in the middle of an ask."""
    reply = {"seed": 1, "ignore_eos": True, "repetition_penalty": 1.1, "stop": "never"}
    commands = [
        {"type": "append", "text": "The price is seven.", "pin": "price"},
        {"type": "append", "token_ids": random_ids(400)},
        {"type": "generate", "max_tokens": 5, **reply},
        {"type": "ask", "text": "The price?", "max_tokens": 1000, **reply},
        {"type": "generate", "max_tokens": 5, "structured_outputs": {"regex": "a+"}, **reply},
        {"type": "append", "text": "Last."},
    ]
    traveller = Traveller(engines[0], commands, stay=12, window=128, archive=32, recall=500)
    state, parts = traveller.leave()
    assert traveller.moved_in == {"ask"}
    return state, parts


def test_format_1_stays_readable(engines, in_mid_reply):
    """Its blocks are another run's, since their bytes depend on the kernels."""
    saved, replies = msgpack.decode(STORED.read_bytes(), type=SavedStream), queue.Queue()
    stream = restored(engines[1], saved, in_mid_reply[1], replies.put)
    stream.thaw(paused=False)
    stream.cancel(3)
    endings = ((r["id"], r["type"]) for r in iter(lambda: replies.get(timeout=60), None))
    finals = list(itertools.islice((each for each in endings if each[1] != "token"), 3))
    assert finals == [(3, "done"), (4, "done"), (5, "appended")]
    stream.erase().result()


def _leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        keys = value if isinstance(value, dict) else {0, len(value) - 1, *range(min(8, len(value)))}
        for key in keys:
            yield from _leaves(value[key], (*path, key))
    yield path


def test_a_damaged_state_harms_no_other_work(engines, in_mid_reply):
    (state, parts), engine, rng = in_mid_reply, engines[1], random.Random(0)
    plain, expected = msgpack.decode(state), scored(submit(engine, [5, 6], greedy(3, logprobs=0)))
    paths, refused = [path for path in _leaves(plain["core"], ("core",))], 0
    for path in rng.sample(paths, 150):
        damaged = holder = copy.deepcopy(plain)
        for key in path[:-1]:
            holder = holder[key]
        match holder[path[-1]]:
            case bool(value):
                holder[path[-1]] = not value
            case int(value):
                holder[path[-1]] = rng.choice([0, -1, value - 1, value + 300, 1 << 40])
            case bytes(value):
                holder[path[-1]] = rng.choice([b"", value[:-1], value[4:], b"\x7f" * len(value)])
            case value:
                holder[path[-1]] = rng.choice([None, type(value)()])
        try:
            saved = msgpack.decode(msgpack.encode(damaged), type=SavedStream)
            stream = restored(engine, saved, parts, lambda reply: None)
        except (DecodeError, RequestError):
            refused += 1
            continue
        stream.thaw(paused=False)
        assert scored(submit(engine, [5, 6], greedy(3, logprobs=0))) == expected, path
        stream.erase().result()
    assert refused > 50
    assert engine.failure is None and engine.streams.taken == 0
    assert not pool_bytes(engine).strip(b"\0")
