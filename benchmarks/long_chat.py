"""Time to first token late in a chat: a stream, the Responses socket, and Chat Completions.

python -m benchmarks.long_chat --turns 200 --window 1024 [flags of the server]

The three hold the same conversation on one server, and take each turn one after another.
"""

import argparse
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as connect_socket

from ringserve.client import Stream, connect
from tests.support.server import serve

SYSTEM = "You answer the telephone for a travel agency. Speak in plain sentences."
CITIES = ("Paris", "Rome", "Pune", "Lima", "Oslo", "Cairo", "Kyoto", "Quito", "Perth", "Dakar")

Turn = Callable[[str, int], tuple[float, str]]  # to the time of the first text, and the reply


def on_stream(stream: Stream) -> Turn:
    def turn(text: str, max_tokens: int) -> tuple[float, str]:
        stream.feed(text, role="user")
        with stream.start_generate(max_tokens=max_tokens, temperature=0) as generation:
            times = [time.perf_counter() for token in generation if token.text]
        return times[0], generation.result().text

    return turn


def on_socket(socket: ClientConnection, window: int) -> Turn:
    body: dict[str, Any] = {"type": "response.create", "instructions": SYSTEM, "window": window}

    def turn(text: str, max_tokens: int) -> tuple[float, str]:
        socket.send(
            json.dumps(body | {"input": text, "max_output_tokens": max_tokens, "temperature": 0})
        )
        times, reply = [], ""
        while not (event := json.loads(socket.recv())).get("response", {}).get("usage"):
            assert "error" not in event, event
            if "delta" in event:
                times.append(time.perf_counter())
                reply += event["delta"]
        body["previous_response_id"] = event["response"]["id"]
        return times[0], reply

    return turn


def over_http(url: str, window: int) -> Turn:
    connection = http.client.HTTPConnection(url.partition("//")[2])
    messages = [{"role": "system", "content": SYSTEM}]

    def turn(text: str, max_tokens: int) -> tuple[float, str]:
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "window": window, "max_tokens": max_tokens, "temperature": 0}
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body | {"stream": True}).encode()
        )
        times, reply = [], ""
        for line in connection.getresponse():
            change = json.loads(line[6:])["choices"][0]["delta"] if b"{" in line else {}
            if change.get("content"):
                times.append(time.perf_counter())
                reply += change["content"]
        messages.append({"role": "assistant", "content": reply})
        return times[0], reply

    return turn


def question(rng: random.Random) -> str:
    first, second = rng.sample(CITIES, 2)
    return (
        f"I have {rng.randrange(3, 20)} days and about {rng.randrange(5, 90)}00 euros for a trip "
        f"from {first} to {second}. What should I see first when I arrive, and why?"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=200, help="the middle of the measured ones")
    parser.add_argument("--measured", type=int, default=21)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--reply-tokens", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds before a measured turn")
    args, flags = parser.parse_known_args()
    formats = ["--quantization", "int8", "--kv-cache-dtype", "int8", "--timeout-keep-alive", 600]
    with (
        serve(*formats, "--enable-prefix-caching", *flags) as server,
        connect(server.url, system=SYSTEM, window=args.window) as stream,
        connect_socket(f"{server.ws_url}/v1/responses", proxy=None) as socket,
    ):
        ways = {
            "stream": on_stream(stream),
            "Responses socket": on_socket(socket, args.window),
            "Chat Completions": over_http(server.url, args.window),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        rng, first_measured = random.Random(0), args.turns - args.measured // 2
        for number in range(1, first_measured + args.measured):
            text, replies = question(rng), {}
            for name in rng.sample(list(ways), len(ways)):
                time.sleep(args.pause if number >= first_measured else 0)
                began = time.perf_counter()
                first_text_at, replies[name] = ways[name](text, args.reply_tokens)
                times[name].append(first_text_at - began)
            assert replies["Responses socket"] == replies["Chat Completions"]
        print(f"{stream.position:,} tokens, in a window of {args.window:,}")
    medians = {name: statistics.median(each[-args.measured :]) for name, each in times.items()}
    print("| through | median ms to the first token | over a stream's |")
    for name, median in medians.items():
        print(f"| {name} | {median * 1000:.1f} | {median / medians['stream']:.2f} |")


if __name__ == "__main__":
    main()
