"""How long a full stream pauses when it moves, and what its neighbours notice.

python -m benchmarks.handover [--moves 10] [--alone] [flags of the server]
"""

import argparse
import contextlib
import statistics
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

from websockets.exceptions import ConnectionClosed

from tests.fleet.replicas import Fleet
from tests.support.checkpoints import SMOL
from tests.support.engines import random_ids
from tests.support.server import Server
from tests.support.streams import ENDLESS, Socket

SETTLE_SECONDS = 0.5  # after each move; the old owner's wiping falls into them


class Generation:
    """An endless reply, and when each of its frames first arrived on any socket."""

    def __init__(self, socket: Socket) -> None:
        self.arrivals: dict[int, float] = {}
        socket.send("generate", **ENDLESS)
        self.follow(socket)

    def follow(self, socket: Socket) -> None:
        def read() -> None:
            with contextlib.suppress(ConnectionClosed):
                while (frame := socket.receive())["type"] == "token":
                    self.arrivals.setdefault(frame["seq"], time.perf_counter())

        self.socket = socket
        threading.Thread(target=read, daemon=True).start()

    def gaps(self, since: float) -> list[float]:
        times = sorted([*self.arrivals.values(), time.perf_counter()])
        return [later - earlier for earlier, later in pairwise(times) if later > since]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=10)
    parser.add_argument("--alone", action="store_true", help="no other stream takes the cores")
    args, flags = parser.parse_known_args()
    flags = ["--kv-cache-memory-bytes", "256M", "--shutdown-timeout", "0", *flags]
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), SMOL, 2, *flags) as fleet:
        servers = [fleet.start(number) for number in range(2)]

        def generating(server: Server, window: int, tokens: int) -> Generation:
            socket = fleet.enter_context(Socket(server).open(window=window))
            socket.call("append", token_ids=random_ids(tokens))
            return Generation(socket)

        mover = generating(servers[0], 4096, 4400)
        neighbours = [generating(server, 256, 8) for server in servers if not args.alone]
        full = mover.socket
        time.sleep(4 * SETTLE_SECONDS)
        figures = {"the stream's time per token, before": mover.gaps(0)[:-1]}
        for number in range(1, args.moves + 1):
            socket, began = fleet.enter_context(Socket(servers[number % 2])), time.perf_counter()
            assert socket.resume(full.id, mover.socket.seq)["type"] == "resumed"
            figures.setdefault("from resume to resumed", []).append(time.perf_counter() - began)
            mover.follow(socket)
            time.sleep(SETTLE_SECONDS)
            figures.setdefault("the stream's pause", []).append(max(mover.gaps(began)))
            if gaps := [gap for each in neighbours for gap in each.gaps(began)]:
                figures.setdefault("its neighbours' longest gap", []).append(max(gaps))
    print(f"{args.moves} moves of {full.opened['kv_bytes'] / 1e6:.0f} MB")
    for name, values in figures.items():
        print(
            f"{name}: median {1e3 * statistics.median(values):.0f} ms, most {1e3 * max(values):.0f}"
        )


if __name__ == "__main__":
    main()
