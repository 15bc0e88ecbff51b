"""The size of a stream's queue: the commands that were accepted and not yet answered."""

from collections import deque

from ringserve.protocol.limits import MAX_QUEUED_BYTES, MAX_QUEUED_COMMANDS
from ringserve.protocol.wire import CommandId


class Backlog:
    def __init__(self) -> None:
        self.commands = 0
        self._bytes = 0
        self._costs: dict[CommandId, deque[int]] = {}  # ids may repeat, or be None

    @property
    def full(self) -> bool:
        return self.commands >= MAX_QUEUED_COMMANDS or self._bytes >= MAX_QUEUED_BYTES

    def add(self, command_id: CommandId, cost: int) -> None:
        self.commands += 1
        self._bytes += cost
        self._costs.setdefault(command_id, deque()).append(cost)

    def remove(self, command_id: CommandId) -> None:
        if (costs := self._costs.get(command_id)) is None:
            return
        self.commands -= 1
        self._bytes -= costs.popleft()
        if not costs:
            del self._costs[command_id]
