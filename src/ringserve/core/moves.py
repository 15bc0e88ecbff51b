"""The core's side of moving a stream: its state goes out or comes in, and then its blocks."""

from collections.abc import Mapping

from msgspec import msgpack

from ringserve.core import messages
from ringserve.core.messages import Done, Failed, Output
from ringserve.core.saved import SavedStreamState
from ringserve.core.streams import StreamState
from ringserve.errors import RequestError, safe_error
from ringserve.execution.runner import Runner
from ringserve.saved import require


def run_move_command(
    command: messages.MoveCommand, streams: Mapping[int, StreamState], runner: Runner
) -> list[Output]:
    """The pool's edits must have run, and no step of this stream may be in flight."""
    try:
        if command.stream not in streams:
            raise RequestError("The stream has ended.", code="closed")
        return [Done(command.id, data=_run(command, streams[command.stream], runner))]
    except Exception as error:
        if runner.failure is not None:
            raise
        orphans = command.unanswered if isinstance(command, messages.RestoreStream) else []
        failure = safe_error(error)
        return [Failed.of(id, failure) for id in (command.id, *orphans)]


def _run(command: messages.MoveCommand, stream: StreamState, runner: Runner) -> bytes | None:
    size = max(1, messages.PART_BYTES // runner.block_bytes)  # blocks in a part
    match command:
        case messages.SaveStream():
            return msgpack.encode(stream.save(num_parts=-(-len(stream.written_blocks()) // size)))
        case messages.RestoreStream():
            stream.restore(msgpack.decode(command.state, type=SavedStreamState))
        case messages.ReadPart(index=index):
            return runner.read_blocks(stream.written_blocks()[index * size : (index + 1) * size])
        case messages.WritePart(index=index):
            blocks = stream.written_blocks()[index * size :]
            require(blocks and command.is_last == (len(blocks) <= size), "blocks")
            require(len(command.data) == len(blocks[:size]) * runner.block_bytes, "blocks")
            runner.write_blocks(blocks[:size], command.data)
    return None
