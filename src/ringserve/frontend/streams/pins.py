"""A stream's pins by name, within its budget. The core knows a pin by the id of its append."""

from collections.abc import Set
from dataclasses import dataclass

from ringserve.errors import RequestError
from ringserve.protocol.frames import AppendFrame
from ringserve.protocol.limits import MAX_PINS
from ringserve.protocol.wire import CommandId


@dataclass(frozen=True, slots=True)
class Pin:
    names: tuple[str | None, CommandId]  # its own, and its append's id
    tokens: int


class Pins:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._pins: dict[int, Pin] = {}

    @property
    def core_ids(self) -> Set[int]:
        return self._pins.keys()

    def add(self, frame: AppendFrame, tokens: int, core_id: int) -> int | None:
        """Return the pin of the same name that this one replaces, if there is one."""
        replaced = next((id for id, pin in self._pins.items() if pin.names[0] == frame.pin), None)
        others = {id: pin for id, pin in self._pins.items() if id != replaced}
        free = self._budget - sum(pin.tokens for pin in others.values())
        if tokens > free:
            raise RequestError(
                f"This pin has {tokens} tokens, and {free} of the pin_budget of {self._budget} "
                "are free. Unpin something, or open the stream with a larger pin_budget.",
                param="pin",
                code="pin_budget_exceeded",
            )
        if len(others) >= MAX_PINS:
            raise RequestError(
                f"A stream holds at most {MAX_PINS} pins. Unpin one, or pin lines together.",
                param="pin",
                code="pin_budget_exceeded",
            )
        name = frame.pin if isinstance(frame.pin, str) else None
        self._pins = others | {core_id: Pin((name, frame.id), tokens)}
        return replaced

    def remove(self, target: str | int) -> int:
        """A name goes before an id, and a later pin before an earlier one."""
        for kind in (0, 1):
            for id, pin in reversed(self._pins.items()):
                if pin.names[kind] == target:
                    del self._pins[id]
                    return id
        raise RequestError(
            "No pin has this name or id; it may have been replaced or unpinned already.",
            param="target",
            code="unknown_pin",
        )
