"""The audit log's format: JSON Lines, in which each record holds the hash of the one before."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ringserve.errors import RingserveError

VERSION = 1
MAX_RECORD_BYTES = 16 << 10


class BrokenChainError(RingserveError):
    """An audit log is not as it was written."""


@dataclass(frozen=True)
class ChainLink:
    """A record's place in the chain."""

    seq: int
    hash: str


ORIGIN = ChainLink(0, "0" * 64)


@dataclass(frozen=True)
class Entry:
    link: ChainLink
    previous: ChainLink
    time: str


@dataclass(frozen=True)
class Summary:
    first: Entry
    last: Entry


def seal(fields: Mapping[str, Any], previous: ChainLink) -> tuple[bytes, ChainLink]:
    """The line of the record that follows `previous`, and its own link."""
    record = {"v": VERSION, "seq": previous.seq + 1, **fields, "prev": previous.hash}
    link = ChainLink(previous.seq + 1, _digest(record))
    return json.dumps(record | {"hash": link.hash}, separators=(",", ":")).encode() + b"\n", link


def read_entry(line: bytes) -> Entry:
    """Check one record against its own hash."""
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
        if record["v"] != VERSION:
            raise BrokenChainError(f"the record's format is not version {VERSION}")
        claimed, seq = record.pop("hash"), record["seq"]
        if _digest(record) != claimed:
            raise BrokenChainError("the record was changed after it was written")
        return Entry(ChainLink(seq, claimed), ChainLink(seq - 1, record["prev"]), record["time"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BrokenChainError("this is not a whole audit record") from None


def check_chain(paths: Iterable[Path], expected_hash: str | None = None) -> Summary:
    """Check that files, in any order, are one unbroken chain that includes `expected_hash`."""
    starts = {path: start[1] for path in paths if (start := next(_entries(path), None))}
    if not starts:
        raise BrokenChainError("There is no record to check. Name the audit log's files.")
    ordered = sorted(starts, key=lambda path: starts[path].link.seq)
    first = last = starts[ordered[0]]
    previous = first.previous
    found = expected_hash is None
    for path in ordered:
        for place, last in _entries(path):
            if last.previous != previous:
                raise BrokenChainError(f"{place}: {_break(previous, last.link)}.")
            previous = last.link
            found |= previous.hash == expected_hash
    if not found:
        raise BrokenChainError("No record has the expected hash: the log was cut or rewritten.")
    return Summary(first, last)


def _entries(path: Path) -> Iterator[tuple[str, Entry]]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_BYTES), b""), 1):
                place = f"{path}, line {number}"
                if line.strip():
                    yield place, read_entry(line)
    except BrokenChainError as error:
        raise BrokenChainError(f"{place}: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is not a whole gzip file"
        raise BrokenChainError(f"{path} cannot be read: {reason}.") from None


def _break(previous: ChainLink, link: ChainLink) -> str:
    if link.seq > previous.seq + 1:
        return f"records {previous.seq + 1} to {link.seq - 1} are missing"
    if link.seq <= previous.seq:
        return f"record {link.seq} comes again, or out of order"
    return "the record does not follow the one before it"


def _digest(record: Mapping[str, Any]) -> str:
    canonical = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated field would show one value to a reader, and another to the hash."""
    record = dict(pairs)
    if len(record) != len(pairs):
        raise ValueError("a field is repeated")
    return record
