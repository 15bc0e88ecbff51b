"""The watchdog's verdicts, on ranks that the test plays itself, with a fast heartbeat."""

import itertools
import socket
import threading
import time
from array import array
from contextlib import suppress
from queue import Queue

import pytest

from ringserve.errors import EngineError, StartupError
from ringserve.execution.ranks import monitor as monitor_module
from ringserve.execution.ranks.channel import MessageKind, RankChannel, to_json
from ringserve.execution.ranks.monitor import Monitor
from ringserve.execution.ranks.process import Placement

TICK = 0.04


class Stage:
    """Two ranks that beat, and do nothing else unless told to."""

    def __init__(self):
        pairs = [socket.socketpair() for _ in range(2)]
        self.placements = [
            Placement(connection=ours, host=None, device_index=0) for ours, _ in pairs
        ]
        self.ranks = [RankChannel(theirs) for _, theirs in pairs]
        self.progress = [itertools.repeat(0), itertools.repeat(0)]  # None: no heartbeat
        self.failures, self.stopped = Queue(), threading.Event()
        self.monitor = Monitor(self, self.failures.put)
        self.monitor.serving = True
        threading.Thread(target=self.beat, daemon=True).start()

    def beat(self):
        while not self.stopped.wait(TICK / 2):
            for rank, progress in zip(self.ranks, self.progress, strict=True):
                with suppress(OSError):
                    if progress:
                        rank.send(MessageKind.HEARTBEAT, [array("q", [next(progress)])])

    def stop(self):
        self.stopped.set()


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.setattr(monitor_module, "HEARTBEAT_SECONDS", TICK)
    stage = Stage()
    yield stage
    stage.monitor.close()
    for rank in stage.ranks:
        rank.close()


def test_answers_find_their_questions_in_any_order_of_ranks(stage):
    waits = [stage.monitor.ask(MessageKind.STEP, [[], []]) for _ in range(2)]
    for rank, step in ((1, 0), (1, 1), (0, 0), (0, 1)):
        stage.ranks[rank].send(MessageKind.DONE, [array("q", [rank, step])])
    for step in (1, 0):
        assert waits[step]() == [[array("q", [rank, step])] for rank in range(2)]


def test_idleness_and_a_long_step_are_no_hang_but_a_stall_is(stage):
    time.sleep(20 * TICK)
    stage.progress[1] = itertools.count()
    wait = stage.monitor.ask(MessageKind.STEP, [[], []])
    time.sleep(20 * TICK)
    assert stage.failures.empty()
    stage.progress[1] = itertools.repeat(0)
    with pytest.raises(EngineError, match="No rank has made progress"):
        wait()
    assert stage.failures.qsize() == 1
    assert stage.stopped.wait(10)


def test_silence_is_noticed_while_idle(stage):
    stage.progress[1] = None
    assert stage.failures.get(timeout=10).startswith("Rank 1 has been silent")
    with pytest.raises(EngineError, match="Rank 1"):
        stage.monitor.ask(MessageKind.STEP, [[], []])


def test_a_send_to_a_stopped_rank_does_not_block_for_ever(stage):
    stage.progress[0] = None
    with pytest.raises(EngineError, match="Rank 0 has been silent"):
        stage.monitor.ask(MessageKind.STEP, [[array("B", bytes(16 << 20))], []])()


def test_the_rank_that_left_is_blamed_and_not_the_peer_that_missed_it(stage):
    def exit_reason(rank):
        if rank == 1:
            stage.ranks[0].send(MessageKind.FAILED, to_json("RuntimeError"))
            stage.ranks[0].close()
            time.sleep(2 * TICK)
        return "left"

    stage.exit_reason = exit_reason
    stage.ranks[1].close()
    assert stage.failures.get(timeout=10).startswith("Rank 1 left")


def test_a_rank_that_cannot_load_says_why(stage):
    stage.monitor.serving = False
    wait = stage.monitor.ask(MessageKind.LOAD, [[], []])
    stage.ranks[1].send(MessageKind.FAILED, to_json("The weights do not fit."))
    with pytest.raises(StartupError, match=r"^Rank 1: The weights do not fit\.$"):
        wait()
