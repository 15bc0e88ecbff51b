"""Messages between the server and a rank: a kind and some typed arrays. Nothing is pickled."""

import contextlib
import json
import socket
import struct
import threading
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import Any

Arrays = list["array[Any]"]

_HEADER = struct.Struct("<qqq")  # the kind, the number of arrays, the bytes that follow
_ENTRY = struct.Struct("<cq")  # an array's type code and bytes
_ZEROS = memoryview(bytes(16 << 10))


class MessageKind(IntEnum):
    # From the server. A rank answers each of these with DONE, in order.
    LOAD = auto()
    MEASURE = auto()
    ALLOCATE = auto()
    STEP = auto()  # LAUNCH and COLLECT in one
    COLLECT = auto()  # the oldest step in flight
    READ_BLOCKS = auto()
    WRITE_BLOCKS = auto()
    WIPE_SCRATCH = auto()
    # From the server, with no answer.
    LAUNCH = auto()
    STOP = auto()
    # From a rank.
    DONE = auto()
    FAILED = auto()
    HEARTBEAT = auto()


class RankChannel:
    """Any thread may send, and one may receive. Every buffer is zeroed once it has been used."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, kind: MessageKind, arrays: Sequence["array[Any]"] = ()) -> None:
        table = b"".join(_ENTRY.pack(a.typecode.encode(), len(a) * a.itemsize) for a in arrays)
        size = len(table) + sum(len(each) * each.itemsize for each in arrays)
        message = bytearray().join([_HEADER.pack(kind, len(arrays), size), table, *arrays])
        try:
            with self._sending:
                self._connection.sendall(message)
        finally:
            zero([message])

    def receive(self) -> tuple[MessageKind, Arrays]:
        """Raises an OSError once the other end has gone."""
        kind, count, size = _HEADER.unpack(self._read(bytearray(_HEADER.size)))
        body = bytearray(size)
        try:
            view, start = self._read(body), count * _ENTRY.size
            arrays: Arrays = []
            for typecode, length in _ENTRY.iter_unpack(view[:start]):
                arrays.append(array(typecode.decode()))
                arrays[-1].frombytes(view[start : start + length])
                start += length
            return MessageKind(kind), arrays
        finally:
            zero([body])

    def close(self) -> None:
        """Also ends a `send` or a `receive` that is under way."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        with self._sending:
            self._connection.close()

    def _read(self, buffer: bytearray) -> memoryview:
        rest = memoryview(buffer)
        while rest:
            if not (count := self._connection.recv_into(rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return memoryview(buffer)


def zero(buffers: Iterable["array[Any] | bytearray"]) -> None:
    for buffer in filter(None, buffers):
        view = memoryview(buffer).cast("B")
        for start in range(0, len(view), len(_ZEROS)):
            view[start : start + len(_ZEROS)] = _ZEROS[: len(view) - start]


def from_json(arrays: Arrays) -> Any:
    return json.loads(arrays[0].tobytes())


def to_json(value: object) -> Arrays:
    """For settings and reports, which hold nothing of users'."""
    return [array("B", json.dumps(value).encode())]
