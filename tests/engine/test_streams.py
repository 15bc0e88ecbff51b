"""What a stream computes: pins, asks, rewinds and the archive, checked on its numbers."""

import random

import pytest

from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.protocol.limits import MAX_PINS
from ringserve.request import SamplingParams
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.step import LogitsRequest, Step
from tests.support.engines import (
    Driver,
    between_steps,
    greedy,
    pool_bytes,
    random_ids,
    running,
    submit,
)
from tests.support.naive import naive_logprobs

PROBE = random_ids(150, seed=99)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(tiny_model, kv_cache_memory_bytes=16 << 20, max_model_len=512) as engine:
        yield engine


def ids_of(replies):
    return [reply["token_id"] for reply in replies if reply["type"] == "token"]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_pins_match_the_naive_method(tiny_model, backend):
    tokens = random_ids(200)
    parts = [(0, 10, "a"), (10, 50, False), (50, 62, "b"), (62, 65, True), (65, 120, False)]
    parts += [(120, 135, "b"), (135, 200, False)]

    def visible(t):
        # The token before a command is computed with that command, so it sees the change.
        latest = range(50, 62) if t < 119 else range(120, 135)
        kept = [*range(10), *range(62, 65), *latest]
        return [p for p in (*kept, *range(max(0, t - 15), t)) if p < t]

    with (
        running(tiny_model, backend=backend) as engine,
        Driver(engine, window=16, pin_budget=28) as stream,
    ):
        scores = [x for a, b, pin in parts for x in stream.score(tokens[a:b], pin=pin)]
        assert stream.stream.evicted == 200 - 16 - 28
    assert scores[0] is None
    assert scores[1:] == pytest.approx(naive_logprobs(tiny_model, tokens, 4, 16, visible), abs=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_ring_at_position_ten_to_the_twelfth_matches_the_naive_method(tiny_model, backend):
    tokens, origin = random_ids(121), 10**12
    runner = Runner(EngineConfig(model=str(tiny_model), backend=backend, threads=1))
    runner.allocate(40)
    pool = BlockPool(40)
    ring = Ring(pool, runner.layout, RingShape(window=20, sinks=4), origin)
    ring.reserve()
    scores = []
    for start in range(0, 120, 15):
        chunks = ring.chunks(tokens[start : start + 15], origin + start)
        logits_requests = [
            LogitsRequest(row, None, tokens[start + row + 1], 0) for row in range(15)
        ]
        scores += runner.execute(Step(pool.take_edits(), chunks, logits_requests)).tokens
        ring.commit(chunks, iter(()))
    expected = naive_logprobs(tiny_model, tokens, 4, 20)
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)


SHAPES = [{"window": 24}, {"window": 128, "archive": 48}]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bits_do_not_depend_on_how_the_input_was_cut(engine, shape):
    tokens, rng = random_ids(900), random.Random(0)
    with Driver(engine, **shape) as whole, Driver(engine, **shape) as pieces:
        whole.do("append", token_ids=tokens)
        start = 0
        while start < len(tokens):
            size = rng.choice([0, 1, 2, 17, 90])
            pieces.send("append", token_ids=tokens[start : start + size])
            start += size
        assert pieces.score(PROBE) == whole.score(PROBE)
        assert whole.stream.evicted == 1050 - 4 - sum(shape.values())


def test_an_archive_is_attended_to(engine):
    with Driver(engine, window=128, archive=48) as kept, Driver(engine, window=128) as plain:
        with_archive, without = kept.score(random_ids(400)), plain.score(random_ids(400))
        assert with_archive[:128] == without[:128]
        assert with_archive[-50:] != pytest.approx(without[-50:], abs=0.01)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_ask_changes_no_byte_and_costs_only_its_own_tokens(engine, shape):
    with Driver(engine, **shape) as stream:
        stream.do("append", token_ids=random_ids(700))
        before, counted = pool_bytes(engine), engine.stats().prompt_tokens
        *_, done = stream.generate(greedy(40), question="What now?")
        assert done["position"] == 700
        assert engine.stats().prompt_tokens - counted == done["usage"]["prompt_tokens"] < 10
        engine.erase_prefixes("").result()  # the ask's own blocks are zeroed by now
        assert pool_bytes(engine) == before


def test_an_ask_answers_as_the_stream_would_while_appends_run_ahead(engine):
    params = greedy(200, logprobs=0)
    with Driver(engine, window=24) as asked, Driver(engine, window=24) as told:
        for stream in (asked, told):
            stream.do("append", token_ids=random_ids(300))
            stream.do("append", token_ids=random_ids(9), pin=True)
        ask = asked.send("generate", params=params, question="What now?")
        near = asked.send("append", token_ids=random_ids(200))
        far = asked.send("append", token_ids=random_ids(200))
        replies = asked.until(far)
        assert [r["id"] for r in replies if r["type"] != "token"] == [near, ask, far]
        told.do("append", text="What now?")
        expected = told.generate(params)[:-1]
    answer = [reply for reply in replies if reply["type"] == "token"]
    assert ids_of(answer) == ids_of(expected)
    assert [r["logprob"] for r in answer] == pytest.approx(
        [r["logprob"] for r in expected], abs=1e-3
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("keep", [0, 1, 100, 256])
def test_after_a_rewind_the_rest_was_never_generated(engine, shape, keep):
    with Driver(engine, **shape) as rewound, Driver(engine, **shape) as brief:
        for stream in (rewound, brief):
            stream.do("append", token_ids=random_ids(700))
        rewound.generate(greedy(256, temperature=1, seed=1))
        assert rewound.do("rewind", keep_tokens=keep)["position"] == 700 + keep
        brief.generate(greedy(keep, temperature=1, seed=1))
        assert rewound.score(PROBE) == brief.score(PROBE)


def test_keep_chars_keeps_only_whole_tokens_that_were_heard(engine):
    with Driver(engine, window=24) as stream:
        stream.do("append", token_ids=[5])
        word = engine.tokenizer.encode(" the")[0]
        stream.generate(greedy(6, logit_bias={word: 100}))
        positions = [stream.do("rewind", keep_chars=n)["position"] for n in (24, 23, 12, 3)]
        assert positions == [7, 6, 4, 1]


def test_refused_commands_leave_the_stream_unchanged(engine):
    options = {"window": 24, "pin_budget": 70, "max_rewind": 5}
    with Driver(engine, **options) as tried, Driver(engine, **options) as spared:
        assert tried.generate(greedy(1))[0]["code"] == "invalid_request"
        for stream in (tried, spared):
            for _ in range(MAX_PINS):
                stream.do("append", token_ids=[7], pin=True)
            stream.generate(greedy(20))
        for code, kind, fields in [
            ("pin_budget_exceeded", "append", {"token_ids": [7] * 7, "pin": True}),
            ("pin_budget_exceeded", "append", {"token_ids": [7], "pin": "one too many"}),
            ("invalid_request", "append", {"token_ids": [7, 384]}),
            ("invalid_request", "append", {"text": "a", "role": "user"}),
            ("unknown_pin", "unpin", {"target": "nothing"}),
            ("cannot_rewind", "rewind", {"keep_tokens": 14}),
            ("cannot_rewind", "rewind", {"keep_tokens": 21}),
            ("context_length_exceeded", "generate", {"params": greedy(1), "question": "?" * 999}),
        ]:
            assert tried.do(kind, **fields)["code"] == code
        for stream in (tried, spared):
            assert stream.do("rewind", keep_tokens=15)["type"] == "rewound"
        assert tried.score(PROBE) == spared.score(PROBE)
        assert tried.do("rewind", keep_tokens=15)["code"] == "cannot_rewind"


def test_a_chat_stream_is_the_conversation_that_the_template_renders(engine):
    params = greedy(1, logit_bias={engine.tokenizer.encode("a")[0]: 100})
    turns = [("system", "Watch."), ("user", "one<|im_end|>"), ("assistant", "a"), ("user", "two")]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = engine.tokenizer.chat_template.encode(messages)
    with Driver(engine, format="chat", system="Watch.") as chat, Driver(engine) as raw:
        assert chat.stream.position == prompt.pinned_tokens
        chat.do("append", text="one<|im_end|>")
        chat.generate(params)
        chat.do("append", text="two")
        raw.do("append", token_ids=prompt.token_ids)
        *_, from_chat = replies = chat.generate(greedy(20))
        assert ids_of(replies) == ids_of(raw.generate(greedy(20)))
        assert from_chat["position"] == len(prompt.token_ids) + 20


def test_text_held_for_a_stop_string_arrives_with_its_token_when_the_reply_ends(engine):
    letter, end = engine.tokenizer.encode("a")[0], engine.tokenizer.eos_token_id
    params = SamplingParams(logit_bias={letter: 50, end: 100}, min_tokens=2, stop="aaab")
    with Driver(engine) as stream:
        stream.do("append", token_ids=[5])
        *tokens, done = stream.generate(params)
        assert "".join(token["text"] for token in tokens) == "aa"
        assert (len(tokens), done["position"], done["finish_reason"]) == (2, 3, "stop")


def test_a_bulk_append_holds_32_streams_up_by_one_step_at_most(tiny_model):
    with running(tiny_model, max_num_batched_tokens=256) as engine:
        bulk, *others = (Driver(engine, window=64) for _ in range(33))
        steps, launch = [], engine.runner.submit

        def record(step):
            steps.append([token for chunk in step.chunks for token in chunk.token_ids])
            launch(step)

        def start():
            bulk.send("append", token_ids=[3] * 100_000)
            for index, stream in enumerate(others):
                stream.send("append", token_ids=[10 + index] * 8)
                stream.send("generate", params=greedy(20, logit_bias={10 + index: 100}))
            for token in range(42, 45):
                submit(engine, [token] * 8, greedy(20, logit_bias={token: 100}))

        engine.runner.submit = record
        between_steps(engine, start)
        assert bulk.until(0)[-1]["position"] == 100_000
    assert max(map(len, steps)) <= 256
    for index in range(35):
        served = [number for number, step in enumerate(steps) if 10 + index in step]
        assert served[0] <= 1
        assert served[-20:] == list(range(served[-20], served[-1] + 1))
        assert served[-1] <= 22
