"""From a row of logits to the result to a logits request, in one program and with no sort.

The program passes over its row, which stays in the L2 cache: twice for a greedy draw, twice more
for a random one, and once for each step of the search for the top-k or top-p threshold.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import Launch, launch, power_of_two
from ringserve.backends.cuda.kernels.numbers import INFINITY, soft_cap
from ringserve.backends.cuda.kernels.records import (
    REQUEST_KIND,
    REQUEST_LOGPROBS,
    REQUEST_SIZE,
    REQUEST_TARGET,
    RESULT_LOGPROB,
    RESULT_RANK,
    RESULT_SIZE,
    RESULT_TOKEN,
    RESULT_TOP_IDS,
    RESULT_TOP_LOGPROBS,
    SAMPLE,
    SAMPLING_ALLOWED,
    SAMPLING_BIASES,
    SAMPLING_FREQUENCY,
    SAMPLING_MIN_P,
    SAMPLING_NUM_BIASES,
    SAMPLING_NUM_SEEN,
    SAMPLING_PRESENCE,
    SAMPLING_REPETITION,
    SAMPLING_SEEN,
    SAMPLING_TEMPERATURE,
    SAMPLING_TOP_K,
    SAMPLING_TOP_P,
    SAMPLING_UNIFORM,
)

_LARGEST = tl.constexpr(3.4028234663852886e38)
_WIDEST_TILE = 4096


def sample(
    logits: Tensor,
    cap: float | None,
    scratch: Tensor,
    inputs: Tensor,
    logits_requests: Tensor,
    results: Tensor,
) -> Launch:
    """`scratch` is float32, of the logits' shape."""
    tile = min(_WIDEST_TILE, power_of_two(logits.shape[1], 128))
    return launch(
        sample_rows,
        (len(logits),),
        logits=logits,
        cap=None if cap is None else float(cap),
        scratch=scratch,
        inputs=inputs,
        logits_requests=logits_requests,
        results=results,
        VOCAB=logits.shape[1],
        TILE=tile,
        num_warps=max(1, tile // 256),
    )


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _read(row: tl.tensor, ids: tl.tensor, cap: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    x = tl.load(row + ids, ids < VOCAB, 0.0).to(tl.float32)
    if cap is not None:
        x = soft_cap(x, cap)
    return tl.where(ids < VOCAB, x, -INFINITY)


@triton.jit
def _comparable(x: tl.tensor) -> tl.tensor:
    """A tiny repetition penalty can overflow a logit, which must stay a number."""
    return tl.where(x == x, tl.minimum(x, _LARGEST), -INFINITY)


@triton.jit
def _copy_allowed(
    logits: tl.tensor,
    cap: tl.tensor,
    row: tl.tensor,
    inputs: tl.tensor,
    allowed: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Copy the logits that the mask allows into `row`, and say whether all were finite."""
    broken = tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB, TILE):
        ids = first + tl.arange(0, TILE)
        x = _read(logits, ids, cap, VOCAB)
        broken |= tl.where((tl.abs(x) < INFINITY) | (ids >= VOCAB), 0, 1)
        words = tl.load(inputs + allowed + ids // 32, ids < tl.where(allowed > 0, VOCAB, 0), -1)
        tl.store(row + ids, tl.where((words >> (ids % 32)) & 1 == 1, x, -INFINITY), ids < VOCAB)
    return tl.max(broken, 0) == 0


@triton.jit
def _adjust(row: tl.tensor, inputs: tl.tensor, request: tl.tensor, TILE: tl.constexpr) -> None:
    """Apply the biases, then the penalties. Barriers order what different threads write."""
    tl.debug_barrier()
    listed, count = (
        inputs + tl.load(request + SAMPLING_BIASES),
        tl.load(request + SAMPLING_NUM_BIASES),
    )
    for first in range(0, count, TILE):
        i = first + tl.arange(0, TILE)
        biased = row + tl.load(listed + i, i < count, 0)
        bias = tl.load(listed + count + i, i < count, 0).to(tl.float32, bitcast=True)
        tl.store(biased, _comparable(tl.load(biased, i < count, 0.0) + bias), i < count)
    tl.debug_barrier()
    listed, count = inputs + tl.load(request + SAMPLING_SEEN), tl.load(request + SAMPLING_NUM_SEEN)
    for first in range(0, count, TILE):
        i = first + tl.arange(0, TILE)
        seen = row + tl.load(listed + i, i < count, 0)
        times = tl.load(listed + count + i, i < count, 0)
        x, repetition = tl.load(seen, i < count, 0.0), _float(request + SAMPLING_REPETITION)
        x = tl.where(x > 0, tl.div_rn(x, tl.zeros_like(x) + repetition), x * repetition)
        x -= _float(request + SAMPLING_FREQUENCY) * times.to(tl.float32)
        x -= tl.where(times > 0, _float(request + SAMPLING_PRESENCE), 0.0)
        tl.store(seen, _comparable(x), i < count)
    tl.debug_barrier()


@triton.jit
def _next_largest(
    row: tl.tensor,
    cap: tl.tensor,
    last: tl.tensor,
    last_id: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The logit and the id after the given ones, by falling logit and then by rising id."""
    best, best_ids = tl.full((TILE,), -INFINITY, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB, TILE):
        ids = first + tl.arange(0, TILE)
        x = _read(row, ids, cap, VOCAB)
        better = (x > best) & ((x < last) | ((x == last) & (ids > last_id)))
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    largest = tl.max(best, 0)
    return largest, tl.min(tl.where(best == largest, best_ids, VOCAB), 0)


@triton.jit
def _weights(x: tl.tensor, odds: tl.tuple) -> tl.tensor:
    """Probabilities, up to a factor that makes the largest 1."""
    largest, temperature, min_p, floor = odds
    weights = tl.where(x == largest, 1.0, tl.exp((x - largest) / temperature))
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _cut(
    row: tl.tensor,
    pivot: tl.tensor,
    odds: tl.tuple,
    COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The number or weight of the logits from `pivot` up, their least, and the next one below."""
    share = tl.zeros((TILE,), tl.float32)
    above, below = tl.full((TILE,), INFINITY, tl.float32), tl.full((TILE,), -INFINITY, tl.float32)
    for first in range(0, VOCAB, TILE):
        x = _read(row, first + tl.arange(0, TILE), None, VOCAB)
        share += tl.where(x >= pivot, 1.0 if COUNT else _weights(x, odds), 0.0)
        above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
        below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
    return tl.sum(share.to(tl.float64), 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _threshold(
    row: tl.tensor,
    wanted: tl.tensor,
    odds: tl.tuple,
    COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The largest logit that, with those above it, makes up the wanted number or share.

    Each pass halves the interval and then moves its end on to a logit that is really there, so
    the search ends after some ten passes where the logits near the threshold are far apart.
    """
    high, floor = odds[0], odds[3]
    whole, low, _ = _cut(row, floor, odds, COUNT, VOCAB, TILE)
    goal = wanted.to(tl.float64) if COUNT else wanted.to(tl.float64) * whole
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        share, above, below = _cut(row, pivot, odds, COUNT, VOCAB, TILE)
        low, high = tl.where(share >= goal, above, low), tl.where(share >= goal, high, below)
    return low


@triton.jit
def _pick(
    row: tl.tensor,
    uniform: tl.tensor,
    odds: tl.tuple,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The last token of any weight whose predecessors' weight is at most the uniform share."""
    goal = uniform * _cut(row, odds[3], odds, False, VOCAB, TILE)[0]
    before = tl.zeros((), tl.float64)
    chosen, before_chosen = 0, before
    for first in range(0, VOCAB, TILE):
        x = _read(row, first + tl.arange(0, TILE), None, VOCAB)
        weight = tl.sum(_weights(x, odds).to(tl.float64), 0)
        reached = (weight > 0) & (before <= goal)
        chosen = tl.where(reached, first, chosen)
        before_chosen = tl.where(reached, before, before_chosen)
        before += weight
    ids = chosen + tl.arange(0, TILE)
    weights = _weights(_read(row, ids, None, VOCAB), odds).to(tl.float64)
    preceding = before_chosen + (tl.cumsum(weights, 0) - weights)
    return tl.max(tl.where((weights > 0) & (preceding <= goal), ids, -1), 0)


@triton.jit
def _sample(
    row: tl.tensor, request: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    largest, token = _next_largest(row, None, INFINITY, 0, VOCAB, TILE)
    temperature = _float(request + SAMPLING_TEMPERATURE)
    if largest == -INFINITY:
        token = -1
    elif temperature > 0:
        min_p, top_p = _float(request + SAMPLING_MIN_P), _float(request + SAMPLING_TOP_P)
        top_k = tl.load(request + SAMPLING_TOP_K)
        floor = tl.full((), -_LARGEST, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _threshold(row, top_k, (largest, temperature, min_p, floor), True, VOCAB, TILE)
        if top_p < 1:
            floor = _threshold(row, top_p, (largest, temperature, min_p, floor), False, VOCAB, TILE)
        uniform = tl.load((request + SAMPLING_UNIFORM).to(tl.pointer_type(tl.float64)))
        token = _pick(row, uniform, (largest, temperature, min_p, floor), VOCAB, TILE)
    return token


@triton.jit
def _write_scores(
    logits: tl.tensor,
    cap: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    result: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    largest, top_id = _next_largest(logits, cap, INFINITY, 0, VOCAB, TILE)
    # The token's own logit is picked from a tile, so that it has the bits that it is ranked by.
    near = token // TILE * TILE + tl.arange(0, TILE)
    own = tl.max(tl.where(near == token, _read(logits, near, cap, VOCAB), -INFINITY), 0)
    total, larger = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB, TILE):
        x = _read(logits, first + tl.arange(0, TILE), cap, VOCAB)
        total += tl.exp(x - largest)
        larger += tl.where(x > own, 1, 0)
    log_total = tl.log(tl.sum(total, 0))
    tl.store(result + RESULT_LOGPROB, (own - largest - log_total).to(tl.int32, bitcast=True))
    tl.store(result + RESULT_RANK, 1 + tl.sum(larger, 0))
    top = largest
    for place in range(count):
        if place > 0:
            top, top_id = _next_largest(logits, cap, top, top_id, VOCAB, TILE)
        logprob = (top - largest - log_total).to(tl.int32, bitcast=True)
        tl.store(result + RESULT_TOP_IDS + place, top_id)
        tl.store(result + RESULT_TOP_LOGPROBS + place, logprob)


@triton.jit
def sample_rows(
    logits: tl.tensor,
    cap: tl.tensor,
    scratch: tl.tensor,
    inputs: tl.tensor,
    logits_requests: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    request, result = logits_requests + number * REQUEST_SIZE, results + number * RESULT_SIZE
    kind = tl.load(request + REQUEST_KIND)
    if kind == 0:
        return
    own, row = logits + number * VOCAB, scratch + number * VOCAB
    token = -1
    if _copy_allowed(own, cap, row, inputs, tl.load(request + SAMPLING_ALLOWED), VOCAB, TILE):
        if kind == SAMPLE:
            _adjust(row, inputs, request, TILE)
            token = _sample(row, request, VOCAB, TILE)
        else:
            token = tl.load(request + REQUEST_TARGET)
    tl.store(result + RESULT_TOKEN, token)
    count = tl.load(request + REQUEST_LOGPROBS)
    if (token >= 0) & (count >= 0):
        _write_scores(own, cap, token, tl.minimum(count, VOCAB), result, VOCAB, TILE)
