"""A recall that is exported, sent as bytes and restored."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from ringserve.errors import EngineError, RequestError
from ringserve.frontend.recall import store
from ringserve.frontend.recall.index import Passage, recall_bytes
from ringserve.frontend.recall.state import IndexState, RecallState
from ringserve.frontend.streams.recall import Recall
from tests.support.engines import Driver, greedy, running

SIZE, MAX_REWIND = 3000, 16


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(tiny_model) as engine:
        yield engine


def opened(engine):
    return Driver(engine, window=160, recall=SIZE, pin_budget=64, max_rewind=MAX_REWIND)


def exported(driver):
    with driver.stream._lock:
        state = driver.stream._recall.export()
    return state.result(60)


def as_received(state):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=RecallState)


def replace_recall(driver, engine, state):
    stream = driver.stream
    stream._recall.close().result(60)
    stream._recall = Recall(engine, SIZE, stream._ring, MAX_REWIND, stream._wake)
    stream._recall.restore(as_received(state))


def test_a_recall_that_moves_after_every_command_gives_the_same_passages(engine):
    def play(moves):
        rng, results = random.Random(0), []
        with opened(engine) as driver:
            for number in range(100):
                topic = rng.choice(["vault", "tower", "mill"])
                kind, fields = rng.choice(
                    [
                        ("append", {"text": f"{topic} {number}\n"}),
                        ("append", {"text": f"{topic} {number}\n" * 50, "recall_only": True}),
                        ("append", {"text": f"{topic} {number}\n", "pin": topic}),
                        ("ask", {"text": f"{topic}?", "params": greedy(2)}),
                        ("generate", {"params": greedy(3)}),
                        ("rewind", {"keep_tokens": 1}),
                    ]
                )
                reply = driver.do(kind, **fields)
                results.append([(each["id"], each["text"]) for each in reply.get("recalled", [])])
                if moves:
                    replace_recall(driver, engine, exported(driver))
            index = exported(driver).index
        return results, index.num_expired, [(each.text, each.position) for each in index.passages]

    results, num_expired, _ = undisturbed = play(moves=False)
    assert play(moves=True) == undisturbed
    assert sum(map(bool, results)) > 10
    assert num_expired > 0


def test_a_passage_still_names_its_pin_after_a_move(engine):
    with opened(engine) as driver:
        for text in ("old", "new"):
            driver.do("append", text=text, pin="safe")
        pins = driver.stream._pins.core_ids
        replace_recall(driver, engine, exported(driver))
        assert [each.pin in pins for each in exported(driver).index.passages] == [False, True]


def test_a_recall_that_lost_text_still_says_so_after_a_move(engine, monkeypatch):
    with opened(engine) as driver:
        with monkeypatch.context() as patch:
            patch.setattr(store.PassageIndex, "add", lambda *_: 1 / 0)
            driver.do("append", text="vault 1")
            state = exported(driver)
        replace_recall(driver, engine, state)
        assert driver.do("ask", text="vault?")["code"] == "engine_error"


def test_a_closed_recall_exports_an_error_and_not_an_empty_index(engine):
    with opened(engine) as driver:
        driver.do("append", text="vault 1")
    with pytest.raises(EngineError, match="ended"):
        exported(driver)


def holding(*passages):
    return {"index": IndexState(list(passages), 0, False)}


@pytest.mark.parametrize(
    "change",
    [
        holding(Passage("a", SIZE + 1)),
        holding(*[Passage("a", 0)] * (SIZE + 1)),
        holding(Passage("a" * (recall_bytes(SIZE) + 1), 1)),
        holding(Passage("a", -1)),
        holding(Passage("a", 1, time=float("nan"))),
        holding(Passage("a", 1, id="i" * 257)),
        {"index": IndexState([], 1 << 63, False)},
        {"turn": [1 << 40]},
        {"turn": [-2]},
        {"turn": [5] * 5000},
        {"reply": [5], "reply_end": 0},
    ],
)
def test_a_state_that_no_recall_could_have_exported_is_refused(engine, change):
    with opened(engine) as driver, pytest.raises((RequestError, msgspec.ValidationError)):
        replace_recall(driver, engine, replace(exported(driver), **change))
