"""Logits requests on their way to the sampling kernel, and its results on their way back."""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from ringserve.backends.cuda.cache import check_range
from ringserve.backends.cuda.kernels import records as r
from ringserve.backends.cuda.staging import StagingBuffer, Words
from ringserve.request import MAX_LOGPROBS
from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken

_RECORD = struct.Struct("<10i6fd")  # the REQUEST and SAMPLE columns, in order
_LARGEST = float(np.finfo(np.float32).max)
_NO_SAMPLING = SamplingMetadata()


def max_words(vocab_size: int) -> int:
    """The most that one request adds to a step: a mask, every token seen, and 4,096 biases."""
    return -(-vocab_size // 32) + 2 * vocab_size + 2 * min(vocab_size, 4096)


def write_logits_requests(
    staging: StagingBuffer,
    section: slice,
    logits_requests: Sequence[LogitsRequest],
    vocab_size: int | None,
) -> None:
    """Without a `vocab_size` this rank does not sample, and only the rows count."""
    for number, request in enumerate(logits_requests):
        sampling, kind = request.sampling or _NO_SAMPLING, r.SAMPLE if request.sampling else r.SCORE
        if vocab_size is not None:
            _check(request, vocab_size)
        allowed = staging.add(sampling.allowed) if sampling.allowed else 0
        biases = _add_biases(staging, sampling, vocab_size or 0)
        seen = _add_list(staging, sampling.seen_ids, sampling.seen_counts, vocab_size or 0)
        _RECORD.pack_into(
            staging.words.data,
            4 * section.start + number * _RECORD.size,
            *(request.row, kind, request.target),
            -1 if request.logprobs is None else request.logprobs,
            *(allowed, *biases, *seen, sampling.top_k),
            min(sampling.repetition_penalty, _LARGEST),
            *(
                sampling.frequency_penalty,
                sampling.presence_penalty,
                min(sampling.temperature, _LARGEST),
            ),
            *(sampling.min_p, sampling.top_p, sampling.uniform),
        )


def read_results(words: Words, logprobs: Sequence[int | None]) -> list[ScoredToken]:
    """`logprobs` is how many likeliest tokens each logits request asked for."""
    results = words[: len(logprobs) * int(r.RESULT_SIZE)].reshape(-1, int(r.RESULT_SIZE))
    tokens = [ScoredToken(token_id) for token_id in results[:, r.RESULT_TOKEN].tolist()]
    for number, (token, count) in enumerate(zip(tokens, logprobs, strict=True)):
        if count is not None and token.token_id >= 0:
            ints, floats = results[number].tolist(), results[number].view(np.float32).tolist()
            token.logprob, token.rank = floats[r.RESULT_LOGPROB], ints[r.RESULT_RANK]
            top_ids = ints[r.RESULT_TOP_IDS :][:count]
            token.top = list(zip(top_ids, floats[r.RESULT_TOP_LOGPROBS :], strict=False))
    return tokens


def _check(request: LogitsRequest, vocab_size: int) -> None:
    sampling = request.sampling
    if sampling is None and request.target >= vocab_size:
        raise ValueError("a logits request's target is out of range")
    if (
        sampling is not None
        and sampling.allowed is not None
        and 32 * len(sampling.allowed) < vocab_size
    ):
        raise ValueError("a mask is shorter than the vocabulary")
    if (request.logprobs or 0) > MAX_LOGPROBS:
        raise ValueError(f"a logits request asks for more than {MAX_LOGPROBS} likeliest tokens")


def _add_biases(
    staging: StagingBuffer, sampling: SamplingMetadata, vocab_size: int
) -> tuple[int, int]:
    """Threads add the biases side by side, so those of one token are summed here."""
    ids, values = sampling.bias_ids, sampling.bias_values
    if ids and values and len(sums := dict.fromkeys(ids, 0.0)) < len(ids):
        for token_id, value in zip(ids, values, strict=True):
            sums[token_id] += value
        ids, values = array("i", sums), array("f", sums.values())
    return _add_list(staging, ids, values, vocab_size)


def _add_list(
    staging: StagingBuffer,
    ids: "array[int] | None",
    values: "array[int] | array[float] | None",
    vocab_size: int,
) -> tuple[int, int]:
    if not ids or not values:
        return 0, 0
    if len(ids) != len(values):
        raise ValueError("a SamplingMetadata's ids and values differ in number")
    check_range(np.frombuffer(ids, np.int32), vocab_size, "a SamplingMetadata's token")
    address = staging.add(ids)
    staging.add(values)
    return address, len(ids)
