import json
import random
import re
import signal
import time
from argparse import ArgumentTypeError
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from ringserve.cli.keyed_pins import KeyedPins
from ringserve.cli.triggers import SurpriseThreshold
from ringserve.cli.watch import duration
from ringserve.client import connect
from ringserve.text.tokenizer import Tokenizer
from tests.support.server import serve, wait_until
from tests.support.streams import rest
from tests.support.terminal import Screen, run, start

TICKS = "".join(f"09:{minute:02} INFY ₹{1500 + minute} 🙏\n" for minute in range(60))
ASK = ("--ask", "Why?", "--max-tokens", 4, "--window", 128, "--every", "1h")


@pytest.fixture(scope="module")
def tiny_server(tiny_model):
    with serve("--threads", 1, model=tiny_model) as running:
        yield running


def answers(*flags, input):
    status, out, errors = run("watch", *ASK, "--json", "--max-lag", "1h", *flags, input=input)
    assert status == 0, errors
    return [json.loads(line) for line in out.splitlines()]


def streams(server):
    return rest(server, "GET").json()["data"]


def without_times(records):
    return [record | {"time": None, "ms_per_token": None} for record in records]


def test_a_real_model_answers_about_its_input(server):
    log = "09:15 The pump started.\n09:16 The boiler caught fire.\n"
    flags = ("--url", server.url, "--ask", "What caught fire?", "--max-tokens", 16)
    status, out, errors = run("watch", *flags, input=log)
    heading, answer = out.split("\n", 1)
    assert status == 0
    assert heading.endswith("lines 1-2] What caught fire?")
    assert "boiler" in answer
    assert "| evicted 0 |" in errors
    assert "ms/token" in errors


def test_only_matching_lines_are_asked_about_with_what_was_evicted(tiny_server):
    text = "pump 7 was serviced\n" + TICKS + "ERROR pump 7\n" + TICKS + "fire\n"
    flags = (
        "--url",
        tiny_server.url,
        "--window",
        256,
        "--ask",
        "Why?",
        "--max-tokens",
        2,
        "--json",
    )
    flags += ("--when", "^ERROR", "--when", "fire$", "--recall", "10k")
    positions = []
    for more in ((), ("--recall-only",)):
        status, out, errors = run("watch", *flags, *more, input=text)
        assert status == 0, errors
        trigger, answer, last_trigger, last = map(json.loads, out.splitlines())
        assert (trigger["type"], trigger["line"], trigger["text"]) == (
            "trigger",
            62,
            "ERROR pump 7",
        )
        assert (answer["reason"], answer["first_line"], last_trigger["line"]) == ("match", 62, 123)
        assert answer["recalled"][-1]["text"] == "pump 7 was serviced"
        positions.append(last["position"])
    assert positions[0] > 1000 > 100 > positions[1]


def test_a_silence_is_reported_once_and_needs_no_question(tiny_server):
    flags = ("--url", tiny_server.url, "--when-silent", "200ms", "--when", "b", "--json")
    with start("watch", *flags) as process:
        assert json.loads(process.stdout.readline())["seconds"] >= 0.2
        time.sleep(0.5)
        process.stdin.write(b"b\n")
        kinds = [json.loads(process.stdout.readline())["type"] for _ in range(2)]
        process.stdin.close()
        assert process.wait(60) == 0
    assert kinds == ["trigger", "silence"]


def test_pins_keep_the_latest_line_of_the_latest_keys(tiny_server):
    notices = []
    with connect(tiny_server.url, format="raw", window=64, pin_budget=20, recall=999) as stream:
        pins = KeyedPins(stream, re.compile(r"^(\w+)=\d"), notices.append)
        assert pins.name("no key") is None
        for line in (
            "aa=1\n",
            "bb=2\n",
            "aa=3\n",
            "cc=4\n",
            "dd=5\n",
            "ee=6\n",
            "zz=7" + " x" * 15,
        ):
            pins.append(line, pins.name(line), logprobs=False)
        stream.append("-\n" * 99)

        def is_pinned(word):  # only what is out of view is recalled
            return not stream.ask(word, max_tokens=1).recalled

        assert [word for word in "1234567" if is_pinned(word)] == list("3456")
    assert len(notices) == 1


def test_the_surprise_threshold_follows_the_feed():
    threshold, rng = SurpriseThreshold(), random.Random(0)

    def alarms(scores, text="tick 1"):
        return sum(threshold.exceeded_by(score, text) is not None for score in scores)

    assert alarms([50, *(rng.uniform(0, 4) for _ in range(200))]) == 0  # the first line is new
    assert alarms([20], "disconnected") == 1
    assert alarms([20] * 8, "heartbeat") == 3  # and then it is routine
    assert alarms(rng.uniform(20, 30) for _ in range(300)) < 40
    assert alarms(rng.uniform(20, 30) for _ in range(300)) == 0


def test_a_real_model_is_surprised_by_a_disconnect(server):
    lines = [f"09:{minute:02} INFY {1500 + minute % 7}\n" for minute in range(45)]
    lines[39] = "09:39 WARN feed from NSE disconnected, retrying\n"
    flags = ("--url", server.url, "--when-surprised", "--json")
    status, out, errors = run("watch", *flags, input="".join(lines))
    assert status == 0, errors
    records = {each["line"]: each for each in map(json.loads, out.splitlines())}
    assert records[40]["surprise"] > records[40]["threshold"]
    assert len(records) <= 3


def test_every_token_is_examined_before_it_is_evicted(tiny_server, tiny_model):
    text = TICKS + "word " * 400 + "x" * 999 + "\n" + TICKS
    records = answers("--url", tiny_server.url, input=text)
    with connect(tiny_server.url) as stream:
        opening = stream.position
        stream.append("a")
        asking = stream.ask("Why?", max_tokens=4, ignore_eos=True).usage.total_tokens
    positions = [opening] + [record["position"] for record in records]
    assert all(0 < new - old <= 128 - asking for old, new in pairwise(positions))
    assert positions[-1] - opening >= len(Tokenizer.load(tiny_model).encode(text))
    assert [record["reason"] for record in records] == ["window"] * (len(records) - 1) + ["end"]
    assert all(b["first_line"] - a["last_line"] in (0, 1) for a, b in pairwise(records))
    assert (records[0]["first_line"], records[-1]["last_line"]) == (1, 121)
    assert records[-1]["evicted"] == positions[-1] - max(4, opening) - 128


def test_the_same_answers_in_process_and_from_a_windows_file(tiny_server, tiny_model):
    windows = TICKS.replace("\n", "\r\n").encode("utf-16")
    remote = answers("--url", tiny_server.url, input=TICKS)
    assert without_times(answers(tiny_model, input=windows)) == without_times(remote)


def test_each_question_is_held_to_the_schema(tiny_server, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"enum": [1, 2]}), encoding="utf-8-sig")
    records = answers("--url", tiny_server.url, "--schema", schema, "--ask", "How?", input="a\n")
    assert {(record["version"], record["type"]) for record in records} == {(1, "answer")}
    assert [record["question"] for record in records] == ["Why?", "How?"]
    assert {record["answer"] for record in records} <= {"1", "2"}


def test_an_answer_that_was_cut_short_is_marked(tiny_server):
    _, out, _ = run("watch", *ASK, "--url", tiny_server.url, input="a\n")
    assert out.endswith("\n[cut at --max-tokens]\n")


def test_no_input_gets_no_answer(tiny_server):
    assert answers("--url", tiny_server.url, input="") == []


def test_a_live_feed_is_asked_about_at_intervals_until_ctrl_c(tiny_server):
    flags = (*ASK, "--url", tiny_server.url, "--json", "--every", "50ms", "--max-lag", "1h")
    with Screen() as screen, start("watch", *flags, stderr=screen.device) as process:
        for number, text in enumerate([b"one\n", b"two, with no line feed"], start=1):
            process.stdin.write(text)
            record = json.loads(process.stdout.readline())
            assert (record["reason"], record["first_line"]) == ("interval", number)
        screen.read_past(f"\rposition {record['position']} | evicted 0")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_until(lambda: tiny_server.metrics()["ringserve:streams_open"] == 0)


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (("watch", *ASK, "--every", "50ms"), signal.SIGTERM),
        (("chat", "--max-tokens", 4), signal.SIGHUP),
    ],
)
def test_a_signal_erases_the_stream_on_the_server(tiny_server, command, number):
    with start(*command, "--url", tiny_server.url) as process:
        process.stdin.write(b"one\n")
        assert process.stdout.readline()  # the start of an answer
        assert len(streams(tiny_server)) == 1
        process.send_signal(number)
        assert process.wait() == 128 + number
    wait_until(lambda: not streams(tiny_server), timeout=30)  # well before it would expire


def test_it_says_when_it_falls_behind_and_when_it_has_caught_up(tiny_server):
    with start("watch", *ASK, "--url", tiny_server.url, "--json", "--max-lag", "1ms") as process:
        process.stdin.write(TICKS.encode())
        kinds = (json.loads(line)["type"] for line in process.stdout)
        assert "behind" in kinds
        assert "caught_up" in kinds
        assert b"Falling behind" in process.stderr.readline()


def test_it_outlives_a_restart_of_the_server(tiny_model):
    with serve("--api-key", "key", model=tiny_model) as first:
        flags = (*ASK, "--url", first.url, "--api-key", "key", "--json", "--every", "50ms")
        with start("watch", *flags, "--max-lag", "1h") as process:
            process.stdin.write(b"one\n")
            before = json.loads(process.stdout.readline())
            first.process.kill()
            first.process.wait()
            with serve("--api-key", "key", "--port", urlsplit(first.url).port, model=tiny_model):
                out, errors = process.communicate(b"two\n")
    assert json.loads(out)["position"] > before["position"]
    assert b"The server restarted" in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--ask"),
        ((*ASK, "--max-tokens", 128), "--window of at least"),
        ((*ASK, "--quantization", "int8"), "--quantization has no effect with --url"),
        ((*ASK, __file__), f"use < {__file__}"),
        ((*ASK, "--encoding", "base64"), "not an encoding"),
        ((*ASK, "--schema", "missing.json"), "cannot read missing.json"),
    ],
)
def test_mistakes_get_one_line(tiny_server, flags, message):
    status, out, errors = run("watch", "--url", tiny_server.url, *flags)
    assert (status > 0, out, errors.count("\n")) == (True, "", 1)
    assert message in errors


def test_durations():
    assert list(map(duration, ["500ms", "30s", "30", "1.5 m", "1H"])) == [0.5, 30, 30, 90, 3600]
    for text in ("0", "-1s", "nan", "soon", ""):
        with pytest.raises(ArgumentTypeError):
            duration(text)
