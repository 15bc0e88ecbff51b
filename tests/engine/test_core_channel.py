"""The socket pair between the front end and the core."""

import socket
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from ringserve.core.channel import CoreChannel, encode

SEND_BUFFER = socket.SOL_SOCKET, socket.SO_SNDBUF


@pytest.mark.parametrize("size", [0, 100, (16 << 10) - 11, 50_000, 1 << 20, 9_000_001])
def test_a_message_arrives_whole_is_zeroed_and_leaves_the_back_pressure_as_it_was(size):
    message = Random(size).randbytes(size)
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        ours.setsockopt(*SEND_BUFFER, 32 << 10)
        before, data = ours.getsockopt(*SEND_BUFFER), encode(message)
        received = pool.submit(CoreChannel(theirs, bytes).receive)
        CoreChannel(ours, bytes).send(data)
        assert received.result() == message
        assert data.count(0) == len(data) > size
        assert ours.getsockopt(*SEND_BUFFER) == before
