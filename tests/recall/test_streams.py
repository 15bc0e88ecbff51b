"""Recall through a stream's commands. The tiny model shows what it was given, not what it knows."""

import random
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from ringserve.errors import OverloadedError, RequestError, StartupError
from ringserve.frontend.recall import store
from ringserve.frontend.recall.index import recall_bytes
from ringserve.frontend.recall.passages import MAX_PASSAGE_TOKENS, Splitter
from ringserve.frontend.recall.selection import HEADING
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL
from tests.support.engines import Driver, greedy, running

FACT = "vault 7294"
FILLER = "so it goes on\n"


@pytest.fixture(scope="module")
def engine(tiny_model):
    flags = {"max_recall": 200_000, "recall_memory_bytes": 3 * recall_bytes(100_000)}
    with running(tiny_model, **flags) as engine:
        yield engine
        assert engine.recall.free_bytes == flags["recall_memory_bytes"]


def opened(engine, **options):
    return Driver(engine, **{"window": 160, "recall": 5000, "pin_budget": 32} | options)


def recalled(stream, question, **fields):
    done = stream.do("ask", text=question, **{"max_tokens": 1} | fields)
    assert done["type"] == "done", done
    return [passage["text"] for passage in done["recalled"]]


def given(stream, question, **fields):
    """The recalled lines that are not there only as neighbours."""
    return [text for text in recalled(stream, question, **fields) if text != FILLER.strip()]


def test_only_what_is_out_of_view_is_recalled(engine):
    with opened(engine) as stream:
        stream.do("append", text="the first line\n")
        began = time.time()
        stream.do("append", text=f"{FACT}\n", id="fact")
        stream.do("append", text="safe 11\n", pin="safe")
        assert recalled(stream, "vault?") == []
        stream.do("append", text=FILLER * 40)
        passage = stream.do("ask", text="vault?", max_tokens=1)["recalled"][-1]
        assert (passage["text"], passage["id"]) == (FACT, "fact")
        assert began <= passage["time"] <= time.time()
        assert recalled(stream, "safe?") == recalled(stream, "vault?", recall_tokens=0) == []
        stream.do("unpin", target="safe")
        assert recalled(stream, "safe?")[-1] == "safe 11"


def test_a_fact_is_in_the_window_or_recalled_at_every_distance(engine):
    """The recalled text itself pushes lines out of the window."""
    with opened(engine) as stream:
        stream.do("append", text="the vault was built long ago\n", recall_only=True)
        start = stream.do("append", text=FILLER)["position"]
        stream.do("append", text="new vault 7294\n")
        outcomes = []
        while stream.do("append", text="-\n")["position"] < start + 200:
            done = stream.do("ask", text="new vault?", max_tokens=1)
            length = done["position"] + done["usage"]["total_tokens"] - start
            outcomes.append(any("7294" in each["text"] for each in done["recalled"]))
            assert outcomes[-1] or length <= 160
            assert length > 155 or not outcomes[-1]
        assert set(outcomes) == {False, True}


def test_the_latest_value_stands_last_even_if_it_is_in_view(engine):
    with opened(engine) as stream:
        stream.do("append", text="vault 1\nvault 2\n", recall_only=True)
        stream.do("append", text="vault 3\n")
        assert recalled(stream, "vault?") == ["vault 1", "vault 2", "vault 3"]


def test_a_line_in_view_is_repeated_only_if_a_feed_of_look_alikes_has_buried_it(engine):
    with opened(engine) as stream:
        stream.do("append", text="old tower code 1\nold vault code 2\nold mill code 3\n")
        assert recalled(stream, "vault code?") == []
        stream.do("append", text="old barn code 4\n", recall_only=True)
        assert recalled(stream, "vault code?") == ["old vault code 2"]
        stream.do("append", text="old shed code 5\n")
        assert recalled(stream, "shed code?") == []


@pytest.mark.parametrize("format", ["raw", "chat"])
def test_the_model_reads_exactly_the_passages_and_an_ask_leaves_no_trace(engine, format):
    with opened(engine, format=format) as stream, opened(engine, format=format, recall=0) as plain:
        position = stream.stream.position
        assert stream.do("append", text=FACT, recall_only=True)["position"] == position
        for each in (stream, plain):
            each.do("append", text="hello\n")
        params = greedy(4, logprobs=0)
        asked = stream.generate(params, question="vault?")
        written = "\n" * (format == "raw") + f"{HEADING}{FACT}\n\nvault?"
        assert asked[:-1] == plain.generate(params, question=written)[:-1]
        assert stream.generate(params, question="vault?") == asked
        assert stream.generate(params, recall_tokens=0) == plain.generate(params)


def test_recall_tokens_bounds_the_prompt(engine):
    with opened(engine) as stream:
        stream.do("append", text="".join(f"vault {n}\n" for n in range(99)), recall_only=True)
        bare = stream.do("ask", text="vault?", max_tokens=1, recall_tokens=0)["usage"]
        for budget in (1, 40, 80, 5000):
            done = stream.do("ask", text="vault?", max_tokens=20, recall_tokens=budget)
            length = done["usage"]["prompt_tokens"]
            assert length <= min(bare["prompt_tokens"] + budget + 1, 160 - 20)
            assert [each["text"] for each in done["recalled"][-1:]] == ["vault 98"] * (budget > 1)


def test_a_generate_searches_by_the_last_user_turn_and_keeps_what_it_recalled(engine):
    with opened(engine, format="chat", window=200) as stream:
        stream.do("append", text=FACT, recall_only=True, role="assistant")
        stream.do("append", text="which ")
        before = stream.do("append", text="vault?")["position"]
        done = stream.generate(greedy(2))[-1]
        assert [each["text"] for each in done["recalled"]] == [FACT]
        assert done["position"] == before + done["usage"]["total_tokens"]
        assert stream.generate(greedy(2))[-1]["recalled"] == []  # the user has said nothing new
        stream.do("append", text="and 7294?")
        assert stream.generate(greedy(2))[-1]["recalled"] == []  # it is in view by now


def test_replies_are_recalled_without_what_was_rewound(engine):
    with opened(engine, format="chat") as stream:
        stream.do("append", text="hello")
        form = {"choice": ["tiger seen, zebra too"]}
        assert stream.do("generate", structured_outputs=form, id="reply")["type"] == "done"
        stream.do("append", text="-", recall_only=True)
        stream.do("rewind", keep_chars=11)
        stream.do("append", text=FILLER * 40)
        passage = stream.do("ask", text="tiger?", max_tokens=1)["recalled"][-1]
        assert (passage["text"], passage["id"]) == ("tiger seen,", "reply")
        assert recalled(stream, "zebra?") == []


def test_the_same_commands_give_the_same_passages_however_they_are_timed(engine):
    rng, commands = random.Random(0), []
    for number in range(120):
        topic = rng.choice(["vault", "tower", "mill"])
        commands.append(
            rng.choice(
                [
                    ("append", {"text": f"{topic} {number}\n"}),
                    ("append", {"text": f"{topic} {number}\n" * 99, "recall_only": True}),
                    ("append", {"text": f"{topic} {number}\n", "pin": topic}),
                    ("ask", {"text": f"{topic}?", "params": greedy(2)}),
                    ("generate", {"params": greedy(3)}),
                    ("rewind", {"keep_tokens": 1}),
                ]
            )
        )

    def play(waits):
        with opened(engine, recall=3000) as stream:
            replies = []
            for kind, fields in [*commands, ("generate", {"params": greedy(1)})]:
                id = stream.send(kind, **fields)
                replies += stream.until(id) if waits else []
            replies += [] if waits else stream.until(id)
        tokens = sorted((each["id"], each["token_id"]) for each in replies if "token_id" in each)
        done = [each for each in replies if each["type"] == "done"]
        return tokens, {r["id"]: [(p["id"], p["text"]) for p in r["recalled"]] for r in done}

    in_step = play(waits=True)
    assert in_step == play(waits=False)
    assert sum(map(bool, in_step[1].values())) > 20


def test_the_oldest_text_goes_first(engine):
    with opened(engine, recall=300) as stream:
        stream.do("append", text=f"{FACT}\n" + FILLER * 5, recall_only=True)
        assert given(stream, "vault?") == [FACT]
        stream.do("append", text=FILLER * 99, recall_only=True)
        assert recalled(stream, "vault?") == []


def test_a_slow_search_holds_up_no_other_stream_and_can_be_cancelled(engine, monkeypatch):
    go_on, search = threading.Event(), store.search

    def slow(index, question, before):
        assert "slow" not in question or go_on.wait(60)
        return search(index, question, before)

    monkeypatch.setattr(store, "search", slow)
    with opened(engine) as stream, opened(engine) as other:
        asked, after = stream.send("ask", text="slow"), stream.send("append", text="more")
        other.do("append", text=FACT, recall_only=True)
        assert recalled(other, "vault?") == [FACT]
        stream.stream.cancel(asked)
        assert [each.get("finish_reason") for each in stream.until(after)] == ["cancelled", None]
        go_on.set()


def test_a_fault_in_the_index_fails_searches_and_spares_the_stream(engine, monkeypatch, caplog):
    with opened(engine) as stream:
        monkeypatch.setattr(store.PassageIndex, "add", lambda *_: int(FACT))
        stream.do("append", text=FACT)
        assert stream.do("ask", text="vault?")["code"] == "engine_error"
        assert recalled(stream, "vault?", recall_tokens=0) == []
    assert FACT not in caplog.text


@pytest.mark.parametrize(
    ("recall", "kind", "fields", "param"),
    [
        (0, "append", {"recall_only": True}, "recall_only"),
        (0, "ask", {"recall_tokens": 5}, "recall_tokens"),
        (99, "append", {"recall_only": True, "pin": True}, "pin"),
        (99, "append", {"recall_only": True, "logprobs": True}, "logprobs"),
        (99, "append", {"recall_only": True, "role": "king"}, "role"),
    ],
)
def test_a_field_that_could_do_nothing_is_refused(engine, recall, kind, fields, param):
    with opened(engine, format="chat", recall=recall) as stream:
        assert stream.do(kind, text="a", **fields)["param"] == param


def test_memory_is_reserved_at_open_and_given_back_by_close_and_erase(engine):
    with pytest.raises(RequestError, match="--max-recall"):
        opened(engine, recall=200_001)
    streams = [opened(engine, recall=100_000) for _ in range(3)]
    assert streams[0].stream.shape["recall_bytes"] == recall_bytes(100_000)
    with pytest.raises(OverloadedError, match="--recall-memory-bytes"):
        opened(engine, recall=1)
    assert engine.streams.taken == 3
    for stream in streams:
        stream.send("append", text=FILLER * 9000, recall_only=True)
    assert streams[0].do("close")["type"] == "closed"
    assert engine.recall.free_bytes == recall_bytes(100_000)
    for stream in streams[1:]:
        stream.stream.erase().result(60)
    assert engine.recall.free_bytes == 3 * recall_bytes(100_000)


def test_the_flag_is_the_default_and_is_checked_at_start(tiny_model):
    with pytest.raises(StartupError, match=r"^--recall may be at most 5 "):
        running(tiny_model, recall=6, max_recall=5).__enter__()
    with running(tiny_model, recall=500) as engine:
        shapes = [Driver(engine, recall=each).stream.shape for each in (None, 0)]
    assert [(each["recall"], bool(each["recall_bytes"])) for each in shapes] == [(500, 1), (0, 0)]


def test_long_lines_are_cut_between_sentences_and_never_inside_a_character():
    tokenizer = Tokenizer.load(Path(snapshot_download(SMOL, allow_patterns="*.json")))
    splitter, encode = Splitter(tokenizer, tokenizer.vocab_size), tokenizer.encode
    for unit in ("The ship sailed on, and on. ", "கதவு திறந்தது ", "🙏", "a\r\n\n"):
        spans = list(splitter.split(encode(unit * 99), is_complete=True))
        texts = list(map(splitter.text, spans))
        assert "".join(texts) == unit * 99
        assert max(map(len, spans)) <= MAX_PASSAGE_TOKENS
        assert all(text.strip()[-1:] in ("", *".ுa🙏") for text in texts)
