"""A step's logits requests as the flat arrays of csrc/step.h, and their answers."""

import struct
from array import array
from collections.abc import Sequence

from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken

_REQUEST = struct.Struct("12q7d")
_NO_TABLES = (0, -1, 0, 0, 0, 0)  # the first entry and the length of each table; -1: no mask
_NO_SAMPLING = SamplingMetadata()


class LogitsRequests:
    def __init__(self, logits_requests: Sequence[LogitsRequest], vocab_size: int) -> None:
        records = bytearray()
        allowed, bias_ids, bias_values = array("I"), array("i"), array("f")
        seen_ids, seen_counts = array("i"), array("i")
        self._places: list[tuple[int, int]] = []  # each one's first result, and num_top
        num_results = 0
        for request in logits_requests:
            sampling = request.sampling or _NO_SAMPLING
            num_top = -1 if request.logprobs is None else min(request.logprobs, vocab_size)
            tables = _NO_TABLES
            if sampling.allowed is not None or sampling.bias_ids or sampling.seen_ids:
                tables = (
                    *(len(allowed), -1 if sampling.allowed is None else len(sampling.allowed)),
                    *(len(bias_ids), len(sampling.bias_ids or ())),
                    *(len(seen_ids), len(sampling.seen_ids or ())),
                )
                allowed.extend(sampling.allowed or ())
                if sampling.bias_ids:
                    bias_ids.extend(sampling.bias_ids)
                    bias_values.extend(sampling.bias_values or ())
                if sampling.seen_ids:
                    seen_ids.extend(sampling.seen_ids)
                    seen_counts.extend(sampling.seen_counts or ())
            records += _REQUEST.pack(
                request.row,
                request.target,
                num_top,
                num_results,
                request.sampling is not None,
                sampling.top_k and min(sampling.top_k, vocab_size),
                *tables,
                sampling.repetition_penalty,
                sampling.frequency_penalty,
                sampling.presence_penalty,
                sampling.temperature,
                sampling.min_p,
                sampling.top_p,
                sampling.uniform,
            )
            self._places.append((num_results, num_top))
            num_results += 1 + num_top if num_top > 0 else 1
        self.inputs = (records, allowed, bias_ids, bias_values, seen_ids, seen_counts)
        self._ids = array("i", [0]) * num_results
        self._logprobs = array("f", [0]) * num_results
        self._ranks = array("i", [0]) * len(logits_requests)
        self.results = (self._ids, self._logprobs, self._ranks)

    def resolve_placeholders(self, token_ids: "array[int]") -> "array[int]":
        """Point each id `~i` of the next step at logits request i's place in the array returned."""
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
