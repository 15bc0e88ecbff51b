"""A step's readouts as the flat arrays of csrc/step.h, and their answers."""

import struct
from array import array
from collections.abc import Sequence

from ringserve.step import Draw, Readout, ScoredToken

_READOUT = struct.Struct("12q7d")
_NO_DRAW = Draw()


class Readouts:
    def __init__(self, readouts: Sequence[Readout], vocab_size: int) -> None:
        records = bytearray()
        allowed, bias_ids, bias_values = array("I"), array("i"), array("f")
        seen_ids, seen_counts = array("i"), array("i")
        self._places: list[tuple[int, int]] = []  # each one's first result, and num_top
        num_results = 0
        for readout in readouts:
            draw = readout.draw or _NO_DRAW
            num_top = -1 if readout.logprobs is None else min(readout.logprobs, vocab_size)
            records += _READOUT.pack(
                readout.row,
                readout.target,
                num_top,
                num_results,
                readout.draw is not None,
                min(draw.top_k, vocab_size),
                len(allowed),
                -1 if draw.allowed is None else len(draw.allowed),
                len(bias_ids),
                len(draw.bias_ids or ()),
                len(seen_ids),
                len(draw.seen_ids or ()),
                draw.repetition_penalty,
                draw.frequency_penalty,
                draw.presence_penalty,
                draw.temperature,
                draw.min_p,
                draw.top_p,
                draw.uniform,
            )
            self._places.append((num_results, num_top))
            num_results += 1 + max(num_top, 0)
            if draw.allowed:
                allowed.extend(draw.allowed)
            if draw.bias_ids:
                bias_ids.extend(draw.bias_ids)
                bias_values.extend(draw.bias_values or ())
            if draw.seen_ids:
                seen_ids.extend(draw.seen_ids)
                seen_counts.extend(draw.seen_counts or ())
        self.inputs = (records, allowed, bias_ids, bias_values, seen_ids, seen_counts)
        self._ids = array("i", [0]) * num_results
        self._logprobs = array("f", [0]) * num_results
        self._ranks = array("i", [0]) * len(readouts)
        self.results = (self._ids, self._logprobs, self._ranks)

    def carry(self, token_ids: "array[int]") -> "array[int]":
        """Point each id `~i` of the next step at readout i's place in the array returned."""
        for row, token_id in enumerate(token_ids):
            if token_id < 0:
                token_ids[row] = ~self._places[~token_id][0]
        return self._ids

    def answers(self) -> list[ScoredToken]:
        tokens = []
        for (first, num_top), rank in zip(self._places, self._ranks, strict=True):
            token = ScoredToken(self._ids[first], self._logprobs[first], rank)
            if num_top > 0 and token.token_id >= 0:
                top = slice(first + 1, first + 1 + num_top)
                token.top = list(zip(self._ids[top], self._logprobs[top], strict=True))
            tokens.append(token)
        return tokens
