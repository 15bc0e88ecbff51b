"""An object's state as plain values, which msgspec writes out and checks as it reads them back.

These values pass between releases. A new field needs a default that means "as before", and any
other change needs a new `FORMAT`. msgspec keeps decoded keys in a cache, so a dictionary with
users' keys is saved as JSON text.
"""

import copy
from array import array
from collections import deque
from typing import Annotated, Any, TypeVar, get_args

from msgspec import Meta, Struct

from ringserve.errors import RequestError
from ringserve.step import UNBOUNDED

FORMAT = 1

Count = Annotated[int, Meta(ge=0, le=UNBOUNDED)]


class Saved(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A field stands for the attribute of its name, with or without a leading underscore."""


_Kind = TypeVar("_Kind", bound=Saved)


def save_fields(kind: type[_Kind], source: object, **given: Any) -> _Kind:
    """Copy each field that is not given from `source`. An array of token ids becomes bytes."""
    for name, hint in kind.__annotations__.items():
        if name not in given:
            given[name] = _plain(getattr(source, _attribute(source, name)), hint)
    return kind(**given)


def restore_fields(target: object, saved: Saved, *skipped: str) -> None:
    """The reverse, into a new object whose attributes are there already."""
    for name in saved.__struct_fields__:
        if name in skipped:
            continue
        attribute, value = _attribute(target, name), getattr(saved, name)
        current = getattr(target, attribute)
        if isinstance(value, Saved):
            restore_fields(current, value)
        elif isinstance(current, deque):
            setattr(target, attribute, deque(value, current.maxlen))
        elif isinstance(current, array):
            setattr(target, attribute, array("i", value))
        else:
            setattr(target, attribute, value)


def require(condition: object, part: str) -> None:
    """Refuse a saved stream that no stream could have written."""
    if not condition:
        raise RequestError(
            f"The stream's state is not valid in its {part}. Run one release on every replica.",
            code="invalid_state",
        )


def _attribute(owner: object, name: str) -> str:
    return f"_{name}" if hasattr(owner, f"_{name}") else name


def _plain(value: Any, hint: Any) -> Any:
    for kind in (hint, *get_args(hint)):
        if value is not None and isinstance(kind, type) and issubclass(kind, Saved):
            return save_fields(kind, value)
    if isinstance(value, array):
        return value.tobytes()
    return list(value) if isinstance(value, deque) else copy.copy(value)
