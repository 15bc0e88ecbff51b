"""The latest passages of a stream, and an SQLite FTS5 index of their terms, all in memory.

The passages are the whole state: adding them to an empty index gives one that answers alike.
"""

import json
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from ringserve.frontend.recall.terms import JOINERS, index_terms
from ringserve.protocol.limits import MAX_NAME_LENGTH
from ringserve.request import MAX_COUNT

BYTES_PER_TOKEN = 64
_MIN_BYTES = 64 << 10  # so that a very small recall still holds a passage with a long id
_FIXED_BYTES = 2 << 20  # SQLite's connection and statements, and the terms of one batch
_ROW_BYTES = 72  # Python's and malloc's headers, and a slot in the deque
_TERM_BYTES = 7  # in FTS5, beside its letters, if no other passage has the term
_INDEX_SLACK = 1.5  # for part-filled pages, a merge under way, and expired passages' terms
_SEGMENTS = 8
_PAGE_BYTES = 8192

Rows = NDArray[np.int64]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
_Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]


class Passage(msgspec.Struct, array_like=True, gc=False):
    text: str
    num_tokens: Count
    time: Annotated[float, msgspec.Meta(ge=0, le=MAX_COUNT)] = 0.0
    id: _Name | int | None = None  # of its append or generate
    role: _Name | None = None  # None for the user's
    position: Count | None = None  # of its first token; None if the model never read it
    pin: Count | None = None  # the core's id of its append


@dataclass(slots=True)
class _Segment:
    first_row: int
    num_bytes: int = 0

    @property
    def table(self) -> str:
        return f"terms{self.first_row}"


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(tuple[Passage, int]).decode  # with the bytes charged for it


def recall_bytes(num_tokens: int) -> int:
    """The most memory that an index of this many tokens takes."""
    return num_tokens and _FIXED_BYTES + _MIN_BYTES + BYTES_PER_TOKEN * num_tokens


class PassageIndex:
    """Row 0 is the oldest passage that is kept. Only one thread may call at a time.

    Each passage is charged the most bytes that it could take. So what is kept depends on the text
    alone, and not on how SQLite has laid it out.

    Deleting from FTS5 makes it grow until a merge. So the terms are in a series of tables, each of
    which is dropped whole once its last passage has expired.
    """

    def __init__(self, max_tokens: int) -> None:
        self.num_tokens = 0
        self.num_expired = 0
        self._max_tokens = max_tokens
        self._max_bytes = recall_bytes(max_tokens) - _FIXED_BYTES
        self._num_bytes = 0
        self._packed: deque[bytes] = deque()
        self._segments: deque[_Segment] = deque()
        self._db = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=4
        )
        self._db.executescript(
            f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_mode = OFF; PRAGMA secure_delete = ON;"
        )

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, row: int) -> Passage:
        return _decode(self._packed[row])[0]

    def __iter__(self) -> Iterator[Passage]:
        return (_decode(packed)[0] for packed in self._packed)

    def add(self, passages: Iterable[Passage]) -> None:
        batch: list[str] = []
        for passage in passages:
            if not self._segments or self._segments[-1].num_bytes > self._max_bytes // _SEGMENTS:
                self._insert(batch)
                self._start_segment()
            terms = index_terms(passage.text)
            batch.append(" ".join(terms))
            term_bytes = len(batch[-1].encode()) + _TERM_BYTES * len(terms)
            size = _ROW_BYTES + len(_encode(passage)) + int(_INDEX_SLACK * term_bytes)
            self._packed.append(_encode((passage, size)))
            self._segments[-1].num_bytes += size
            self._num_bytes += size
            self.num_tokens += passage.num_tokens
        self._insert(batch)

    def rows_with(self, term: str, first_row: int = 0) -> Rows:
        return self._select(
            "SELECT rowid AS row FROM {}(:term) WHERE rowid >= :first", term, first_row
        )

    def newest_rows_with(self, term: str, limit: int) -> Rows:
        """Newest first. It is slower per row than `rows_with`."""
        newest = (
            "SELECT rowid AS row FROM {}(:term) WHERE rowid >= :first ORDER BY 1 DESC LIMIT :limit"
        )
        return self._select(f"SELECT * FROM ({newest})", term, 0, limit)

    def bytes_in_use(self) -> int:
        """What the passages and SQLite's pages take now, free pages included."""
        (pages,) = self._db.execute("PRAGMA page_count").fetchone()
        return int(pages) * _PAGE_BYTES + sum(map(len, self._packed)) + _ROW_BYTES * len(self)

    def close(self) -> None:
        self._db.close()
        self._packed.clear()

    def _select(self, query: str, term: str, first_row: int, limit: int = -1) -> Rows:
        if not self._packed:
            return np.empty(0, np.int64)
        union = " UNION ALL ".join(query.format(each.table) for each in reversed(self._segments))
        # One string, because fetching rows would give up the GIL and wait for it once a row.
        (rows,) = self._db.execute(
            f"SELECT group_concat(row, ' ') FROM ({union} LIMIT :limit)",
            {"term": f'"{term}"', "first": self.num_expired + first_row, "limit": limit},
        ).fetchone()
        return np.fromstring(rows or "", np.int64, sep=" ") - self.num_expired

    def _start_segment(self) -> None:
        self._segments.append(_Segment(self.num_expired + len(self)))
        table = self._segments[-1].table
        self._db.executescript(
            f"CREATE VIRTUAL TABLE {table} USING fts5(terms, content='', detail=none,"
            f" columnsize=0, tokenize=\"porter ascii tokenchars '{JOINERS}'\");"
            # Small leaves fill SQLite's pages well.
            f"INSERT INTO {table}({table}, rank) VALUES ('pgsz', 1000);"
        )

    def _insert(self, batch: list[str]) -> None:
        """Index the terms of the newest passages, and let the oldest passages go."""
        if not batch:
            return
        self._db.execute(
            f"INSERT INTO {self._segments[-1].table}(rowid, terms)"
            " SELECT ? + key, value FROM json_each(?)",
            (self.num_expired + len(self) - len(batch), json.dumps(batch, ensure_ascii=False)),
        )
        batch.clear()
        while self.num_tokens > self._max_tokens or self._num_bytes > self._max_bytes:
            oldest, size = _decode(self._packed.popleft())
            self.num_tokens -= oldest.num_tokens
            self._num_bytes -= size
            self.num_expired += 1
        while len(self._segments) > 1 and self._segments[1].first_row <= self.num_expired:
            self._db.execute(f"DROP TABLE {self._segments.popleft().table}")
