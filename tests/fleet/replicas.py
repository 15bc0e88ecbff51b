"""Real replicas on loopback, and a trap that holds a move at a chosen stage."""

import json
from contextlib import ExitStack, contextmanager

from tests.support.balancers import free_port
from tests.support.server import patched, serve, wait_until

PEER_KEY = "7" * 64
SMALL = ("--threads", 1, "--kv-cache-memory-bytes", "64M", "--max-model-len", 512)

# The side that is held, and how many messages of the move it has sent by then.
STAGES = {
    "offered": ("receiver", 0),
    "frozen": ("sender", 1),
    "restored": ("receiver", 1),
    "half of the blocks": ("sender", 4),
    "all blocks": ("receiver", 2),
    "before the commit": ("sender", 5),
    "after the commit": ("receiver", 3),
}
TWO_PARTS = {"window": 2400}  # of the tiny model's blocks, once the window is full

_TRAP = """
import sys
if "serve" in sys.orig_argv:
    import asyncio, pathlib
    from ringserve.server.fleet import limits, link, moves
    limits.SILENCE_SECONDS = {silence}
    trap = pathlib.Path({trap!r})
    run, send_bytes = moves.Moves._run, link.PeerLink.send_bytes

    async def counting(self, offer, link, steps):
        link.sent = 0
        link.side = "sender" if "Moves.send" in steps.__qualname__ else "receiver"
        await run(self, offer, link, steps)

    async def held(self, data):
        if hasattr(self, "side"):
            if trap.exists() and trap.read_text() == f"{{self.side}} {{self.sent}}":
                trap.write_text("sprung")
                while trap.exists():
                    await asyncio.sleep(0.01)
            self.sent += 1
        await send_bytes(self, data)

    moves.Moves._run, link.PeerLink.send_bytes = counting, held
"""


class Trap:
    """Holds the next move of any replica that runs with `env`."""

    def __init__(self, folder, silence=15):
        self._path = folder / "trap"
        self.env = patched(folder, _TRAP.format(trap=str(self._path), silence=silence))

    @contextmanager
    def holding(self, stage, begin):
        self._path.write_text("{} {}".format(*STAGES[stage]))
        try:
            result = begin()
            wait_until(lambda: self._path.read_text() == "sprung", 30)
            yield result
        finally:
            self._path.unlink()


class Fleet(ExitStack):
    def __init__(self, folder, model, size, *flags, env=None):
        super().__init__()
        self.folder, self._model, self._flags, self._env = folder, model, flags, env
        self.ports = [free_port() for _ in range(size)]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.key_file = folder / "peer.key"
        self.key_file.write_text(f"{PEER_KEY}\n")

    def start(self, number, *flags, model=None):
        peers = "--peers", *self.urls, "--peer-key-file", self.key_file, "--shutdown-timeout", 60
        own = "--port", self.ports[number], "--audit-log", self.folder / f"audit-{number}.jsonl"
        flags = *SMALL, *peers, *own, *self._flags, *flags
        return self.enter_context(serve(*flags, model=model or self._model, env=self._env))

    def audit(self, number, event):
        lines = (self.folder / f"audit-{number}.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["event"] == event]


def streams_open(server):
    return server.metrics()["ringserve:streams_open"]
