"""Stands in for the extension's Executor, and forwards its calls to the program of main.cpp."""

import struct
from itertools import count


def _flatten(value):
    if isinstance(value, tuple):
        return [array for item in value for array in _flatten(item)]
    if isinstance(value, list):
        return [struct.pack(f"{len(value)}q", *value)]
    if isinstance(value, int):
        return _flatten([value])
    return [value.encode() if isinstance(value, str) else bytes(value)]


class RemoteExecutor:
    _ids = count()

    def __init__(self, process, *arguments):
        self._process = process
        self._id = next(self._ids)
        self._call("create", *arguments)

    def __getattr__(self, method):
        def call(*arguments):
            results = self._call(method, *arguments)
            return int.from_bytes(results[0], "little") if results else None

        return call

    def zero_blocks(self, blocks):
        self._call("zero_blocks", list(blocks))

    def read_blocks(self, blocks):
        return bytes(self._call("read_blocks", list(blocks))[0])

    def write_blocks(self, blocks, data):
        self._call("write_blocks", list(blocks), data)

    def run(self, token_ids, groups, state, logits_requests, results, exchange):
        arguments = (token_ids, len(groups), *groups, state, logits_requests, results)
        filled = self._call("run", *arguments, exchange=exchange)
        for result, data in zip(results, filled, strict=True):
            memoryview(result).cast("B")[:] = data

    def _call(self, method, *arguments, exchange=None):
        self._send(method, self._id, *arguments)
        while True:
            kind, *arrays = [self._read(self._read_size()) for _ in range(self._read_size())]
            if kind == b"done":
                return arrays
            if kind == b"refused":
                raise ValueError(arrays[0].decode())
            numbers, source, target = arrays
            try:
                exchange(*struct.unpack("2q", numbers), source or None, target)
            except BaseException:
                self._send(b"")
                raise
            self._send(target)

    def _send(self, *values):
        arrays = _flatten(values)
        sized = (struct.pack("q", len(array)) + array for array in arrays)
        self._process.stdin.write(struct.pack("q", len(arrays)) + b"".join(sized))
        self._process.stdin.flush()

    def _read_size(self):
        return int.from_bytes(self._read(8), "little")

    def _read(self, size):
        data = bytearray(self._process.stdout.read(size))
        assert len(data) == size, "the program died; its report is in the captured stderr"
        return data
