"""A rank's process: `python -m ringserve.execution.ranks RANK PARENT CONNECTION [STORE]`."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import sys
import threading
import time
from array import array
from queue import SimpleQueue

from ringserve.errors import RingserveError
from ringserve.execution.ranks.channel import Arrays, MessageKind, RankChannel, to_json, zero
from ringserve.execution.ranks.monitor import HEARTBEAT_SECONDS
from ringserve.execution.ranks.process import EXIT_SECONDS
from ringserve.execution.ranks.rank import Rank
from ringserve.privacy.logs import configure_logging
from ringserve.privacy.process import is_hardened
from ringserve.privacy.residue import wipe_residue

_PR_SET_PDEATHSIG = 1

Inbox = SimpleQueue[tuple[MessageKind, Arrays] | None]  # None: the server has gone


def main(number: int, parent: int, connection: int, store: int | None = None) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        return 1
    # A terminal and systemd signal the whole group, and the server needs its ranks to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging()
    channel = RankChannel(socket.socket(fileno=connection))
    rank = Rank(number, store)
    inbox: Inbox = SimpleQueue()
    abandoned = threading.Event()
    threading.Thread(target=_listen, args=[channel, inbox, abandoned], daemon=True).start()
    threading.Thread(target=_beat, args=[channel, rank], daemon=True).start()
    try:
        while (request := inbox.get()) is not None:
            if request[0] == MessageKind.STOP:
                return 0
            _serve(rank, channel, *request)
    except RingserveError as error:
        _report(channel, str(error))
    except Exception as error:
        # When a peer dies our links fail too. The server must hear of the cause first.
        if not abandoned.wait(HEARTBEAT_SECONDS):
            logging.getLogger("ringserve").exception("Rank %d failed:", number)
            _report(channel, f"{type(error).__name__}; its log has more")
    rank.zero_everything()
    return 1


def _serve(rank: Rank, channel: RankChannel, kind: MessageKind, message: Arrays) -> None:
    if kind == MessageKind.LAUNCH:
        rank.launch(message)
        return
    try:
        answer = rank.answer(kind, message)
    finally:
        zero(message)
    if kind == MessageKind.WIPE_SCRATCH and is_hardened():
        wipe_residue()
    channel.send(MessageKind.DONE, answer)
    zero(answer)


def _report(channel: RankChannel, reason: str) -> None:
    with contextlib.suppress(OSError):
        channel.send(MessageKind.FAILED, to_json(reason))


def _listen(channel: RankChannel, inbox: Inbox, abandoned: threading.Event) -> None:
    """Reads ahead, so that a busy stage never holds up the server's next step."""
    with contextlib.suppress(OSError):
        while True:
            inbox.put(channel.receive())
    abandoned.set()
    inbox.put(None)
    time.sleep(EXIT_SECONDS)
    os._exit(1)  # the main thread is stuck in a link or a long step


def _beat(channel: RankChannel, rank: Rank) -> None:
    with contextlib.suppress(OSError):
        while True:
            channel.send(MessageKind.HEARTBEAT, [array("q", [rank.progress()])])
            time.sleep(HEARTBEAT_SECONDS)


if __name__ == "__main__":
    # No orderly exit: torch.distributed's would wait for peers that may have gone.
    os._exit(main(*map(int, sys.argv[1:])))
