"""Ranks an index's passages for a question.

A term weighs its inverse document frequency, as in BM25. BM25's corrections for a passage's length
and for repeated terms are left out: lines that differ only in a value must tie, so that the newest
wins. A passage also gets part of the weight of the terms that only its neighbours have, because an
answer often follows the line that names its subject.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ringserve.frontend.recall.index import Passage, PassageIndex, Rows
from ringserve.frontend.recall.terms import query_terms

MAX_QUERY_TERMS = 48  # each has a bit in `Hit.terms`
MAX_POSTINGS = 40_000  # about the most rows that one search reads
MAX_HITS = 128
_PROBE_ROWS = 128
# By the distance from the row that has the term. The larger shares come last, and overwrite.
_SHARES = {-3: 0.3, 3: 0.3, -2: 0.4, 2: 0.5, -1: 0.5, 1: 0.7, 0: 1.0}
_REACH = max(_SHARES)
_MIN_SHARE_OF_BEST = 0.25
_NEWEST_OF = 3  # the best matches whose newest equal is always a hit
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True, slots=True)
class Hit:
    number: int  # counts all the passages that the stream has had
    passage: Passage
    terms: int  # a bit for each of the question's terms that it has; equals have the same bits
    is_look_alike: bool = False


def search(index: PassageIndex, question: str, before: int | None = None) -> list[Hit]:
    """The best passages, best first and newest first among equals.

    Passages from the position `before` on are left out, since they are the question itself.
    """
    size, left_out = len(index), _rows_from(index, before)
    scores, terms = np.zeros(size, np.float32), np.zeros(size, np.int64)
    for bit, (rows, count) in enumerate(_postings(index, question)):
        rows = rows[~np.isin(rows, left_out)] if left_out else rows
        weight = math.log(1 + (size - count + 0.5) / (count + 0.5))
        gains = np.zeros(size + 2 * _REACH, np.float32)
        for distance, share in _SHARES.items():
            gains[_REACH + distance :][rows] = share * weight
        scores += gains[_REACH:-_REACH]
        terms[rows] |= 1 << bit
    scores[left_out] = 0
    if not scores.any():
        return []
    best = _with_newest_equals(_best_rows(scores), terms)
    hits, best_terms, best_text = [], int(terms[best[0]]), index[best[0]].text
    for row, own in zip(best, terms[best].tolist(), strict=True):
        passage = index[row]
        # A line with the best one's pattern that matches less of the question is the same report
        # about something else, and a small model would take its value.
        matches_less = own != best_terms and not own & ~best_terms
        is_look_alike = matches_less and have_one_pattern(passage.text, best_text)
        hits.append(Hit(index.num_expired + row, passage, own, is_look_alike))
    return hits


def have_one_pattern(line: str, other: str) -> bool:
    """Whether two lines agree word for word, numbers aside, in at least half of their places."""
    words, pattern = _NUMBER.sub("0", line).split(), _NUMBER.sub("0", other).split()
    return len(words) == len(pattern) and 2 * sum(map(str.__eq__, words, pattern)) >= len(words)


def _rows_from(index: PassageIndex, position: int | None) -> list[int]:
    if position is None:
        return []
    starts = {row: index[row].position for row in range(len(index))[-MAX_HITS:]}
    return [row for row, start in starts.items() if start is not None and start >= position]


def _postings(index: PassageIndex, question: str) -> list[tuple[Rows, float]]:
    """For each of the question's terms, its rows and how many the whole index has.

    The rarest terms are read first. Once MAX_POSTINGS are spent, a term counts only in its newest
    rows. One that nearly every passage has says nothing, and is not read.
    """
    size, left = len(index), MAX_POSTINGS
    postings: list[tuple[Rows, float]] = []
    for count, term, rows in sorted(_probe(index, question), key=lambda probe: probe[:2]):
        if len(rows) == _PROBE_ROWS and postings and count > size * (0.9 if count <= left else 0.5):
            break
        if len(rows) == _PROBE_ROWS < left:
            first_row = max(0, int(size * (1 - left / count)))
            rows = index.rows_with(term, first_row)
            count, left = len(rows) * size / (size - first_row), left - len(rows)
        postings.append((rows, count))
    return postings


def _probe(index: PassageIndex, question: str) -> list[tuple[float, str, Rows]]:
    """Each term's newest rows, and the count that they suggest. Later words come first."""
    probes: dict[str, Rows] = {}
    for forms in reversed(query_terms(question)):
        for term in forms:
            if term not in probes and len(probes) < MAX_QUERY_TERMS:
                probes[term] = index.newest_rows_with(term, _PROBE_ROWS)
            # The parts of an identifier that is there would only bring others like it.
            if term == forms[0] and term.isascii() and len(probes.get(term, ())):
                break
    size = len(index)
    return [
        (len(rows) * (size / (size - rows[-1]) if len(rows) == _PROBE_ROWS else 1), term, rows)
        for term, rows in probes.items()
        if len(rows)
    ]


def _best_rows(scores: NDArray[np.float32]) -> list[int]:
    rows = np.flatnonzero(scores >= _MIN_SHARE_OF_BEST * scores.max())
    # Positive floats sort as their bits do, so one integer orders by score and then by age.
    keys = scores[rows].view(np.int32).astype(np.int64) << 32 | rows
    if len(keys) > MAX_HITS:
        keys = np.partition(keys, -MAX_HITS)[-MAX_HITS:]
    return [key & 0xFFFFFFFF for key in sorted(keys.tolist(), reverse=True)]


def _with_newest_equals(rows: list[int], terms: NDArray[np.int64]) -> list[int]:
    """An old line with lucky neighbours must not hide the latest of its kind."""
    ordered, seen = [], {0}
    for row in rows:
        if (own := int(terms[row])) not in seen and len(seen) <= _NEWEST_OF:
            seen.add(own)
            ordered.append(int(np.flatnonzero(terms == own)[-1]))
        ordered.append(row)
    return list(dict.fromkeys(ordered))
