"""Messages over a socket pair, as length-prefixed MessagePack. There is no pickle and no port."""

import contextlib
import socket
from typing import Any

from msgspec import msgpack

from ringserve.execution.ranks.channel import zero

_HEADER_BYTES = 8
_BULK_BYTES = 128 << 10  # such as a part of a moving stream's blocks


def encode(message: object) -> bytearray:
    data = bytearray(_HEADER_BYTES)
    msgpack.Encoder().encode_into(message, data, _HEADER_BYTES)
    data[:_HEADER_BYTES] = (len(data) - _HEADER_BYTES).to_bytes(_HEADER_BYTES)
    return data


class CoreChannel:
    """One thread sends and one receives. Each message's buffer is zeroed once it is used."""

    _unfilled: memoryview  # the part of the header or the body that has yet to arrive

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.connection = connection
        self._decoder = msgpack.Decoder(incoming)
        self._expect(_HEADER_BYTES, is_body=False)

    def send(self, data: bytearray) -> None:
        """If the other end has gone, `receive` is the one to say so."""
        with contextlib.suppress(OSError):
            if len(data) < _BULK_BYTES:
                self.connection.sendall(data)
            else:
                self._send_bulk(data)
        zero([data])

    def _send_bulk(self, data: bytearray) -> None:
        """A small buffer would make this thread wait for the reader dozens of times."""
        option = socket.SOL_SOCKET, socket.SO_SNDBUF
        usual = self.connection.getsockopt(*option) // 2  # Linux doubles what it is given
        self.connection.setsockopt(*option, 4 << 20)
        self.connection.sendall(data)
        self.connection.setsockopt(*option, usual)

    def receive(self, wait: bool = True) -> Any:
        """Raises BlockingIOError if it would have to wait, and another OSError at the end."""
        while True:
            while self._unfilled:
                flags = 0 if wait else socket.MSG_DONTWAIT
                if not (count := self.connection.recv_into(self._unfilled, 0, flags)):
                    raise ConnectionResetError
                self._unfilled = self._unfilled[count:]
            data = self._buffer
            if self._is_body:
                self._expect(_HEADER_BYTES, is_body=False)
                message = self._decoder.decode(data)
                zero([data])
                return message
            self._expect(int.from_bytes(data), is_body=True)

    def _expect(self, size: int, is_body: bool) -> None:
        self._buffer, self._is_body = bytearray(size), is_body
        self._unfilled = memoryview(self._buffer)
