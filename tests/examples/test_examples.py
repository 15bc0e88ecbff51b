import json
import re
import subprocess
import sys
from pathlib import Path

from ringserve.client import connect

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(name, server, *flags):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--url", server.ws_url, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_ticker_monitor_decides_the_same_on_every_replay(server):
    def replay():
        return run("ticker_monitor", server, "--minutes", 3, "--window", 160)

    alone = replay()
    with connect(server.url, window=64) as other:
        other.append("Count for ever.")
        with other.start_generate(ignore_eos=True):
            assert replay() == alone
    minutes = [json.loads(line) for line in alone.splitlines()]
    assert [minute["sent_messages"] for minute in minutes] == [1, 2, 2]
    assert minutes[-1]["evicted"] > 0
    assert any(minute["review"] for minute in minutes)
    for minute in minutes:
        assert (minute["review"] is None) == (minute["proposal"]["action"] == "hold")


def test_telematics_recalls_pins_that_have_left_the_window(server):
    *_, cargo, fault = run("telematics", server, "--readings", 50, "--window", 128).splitlines()
    assert "mangoes" in cargo
    assert "coolant" in fault
    assert int(re.search(r"evicted (\d+)", fault)[1]) > 500


def test_the_voice_agent_goes_on_from_what_was_heard(server):
    out = run("voice_agent", server, "--seconds-per-word", 0)
    pattern = r"caller: (.*?)\nagent: (.*?)( \[interrupted\])? \[position (\d+)\]"
    *interrupted, (question, answer, _, position) = re.findall(pattern, out, re.DOTALL)
    assert [(len(heard.split()), bool(mark)) for _, heard, mark, _ in interrupted] == [
        (14, True),
        (5, True),
    ]
    system = re.search(r'SYSTEM = "(.*)"', (EXAMPLES / "voice_agent.py").read_text())[1]
    with connect(server.url, system=system, window=1024) as stream:
        for said, heard, *_ in interrupted:
            stream.append(said)
            stream.append(heard, role="assistant")
        stream.append(question)
        reply = stream.generate(max_tokens=96, temperature=0)
    assert (reply.text, reply.position) == (answer, int(position))
