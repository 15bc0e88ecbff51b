"""From a row of logits to the result of a logits request, with no sort.

A row is cut into slices, each with a program of its own, so that even one row uses many
multiprocessors. There are three kernels:

1. `adjust_logits` applies the mask, biases and penalties to a slice, and finds its maximum.
2. `filter_logits` lists the slice's candidates: the few logits that top-k or top-p might keep.
3. `sample_rows`, one program for a row, searches the candidates for the threshold and picks.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import (
    Launch,
    ceil_div,
    launch,
    power_of_two,
    wait_for_previous_kernel,
)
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
_WIDEST_SLICE = 4096

# What is known of one slice. These are float64, which holds every id and count exactly.
_BROKEN = tl.constexpr(0)  # 1 if a raw logit is not finite
_RAW_MAX = tl.constexpr(1)
_RAW_SUM = tl.constexpr(2)  # of exp(logit - _RAW_MAX)
_MAX = tl.constexpr(3)  # of the adjusted logits
_ARGMAX = tl.constexpr(4)
_WEIGHT = tl.constexpr(5)  # before top-k and top-p
_CANDIDATES = tl.constexpr(6)  # their number
_STATS_SIZE = tl.constexpr(7)


def stats_width(vocab_size: int) -> int:
    return ceil_div(vocab_size, _slice_size(vocab_size)) * int(_STATS_SIZE)


def sample(
    logits: Tensor,
    cap: float | None,
    adjusted: Tensor,
    candidates: Tensor,
    stats: Tensor,
    inputs: Tensor,
    requests: Tensor,
    results: Tensor,
) -> list[Launch]:
    """`logits` are float32 and are capped in place. The two buffers after them have their shape."""
    rows, vocab_size = logits.shape
    size = _slice_size(vocab_size)
    slices = ceil_div(vocab_size, size)
    common = {"adjusted": adjusted, "stats": stats, "requests": requests, "VOCAB": vocab_size}
    common |= {"SLICE": size, "num_warps": max(1, size // 512)}
    search = {"candidates": candidates, "SLICES": power_of_two(slices)}
    more_warps = {"num_warps": max(1, size // 256)}  # one program searches a whole row
    cap = None if cap is None else float(cap)
    return [
        launch(adjust_logits, (rows, slices), logits=logits, cap=cap, inputs=inputs, **common),
        launch(filter_logits, (rows, slices), **common | search),
        launch(
            sample_rows, (rows,), logits=logits, results=results, **common | search | more_warps
        ),
    ]


def _slice_size(vocab_size: int) -> int:
    return min(_WIDEST_SLICE, power_of_two(vocab_size, 128))


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _read(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < VOCAB, -INFINITY)


@triton.jit
def _comparable(x: tl.tensor) -> tl.tensor:
    """A tiny repetition penalty can overflow a logit, which must stay a number."""
    return tl.where(x == x, tl.minimum(x, _LARGEST), -INFINITY)


@triton.jit
def _argmax(x: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, ...]:
    """The largest value, and the lowest id that has it."""
    largest = tl.max(x, 0)
    return largest, tl.min(tl.where(x == largest, ids, 0x7FFFFFFF), 0)


@triton.jit
def _row_stats(stats: tl.tensor, VOCAB: tl.constexpr, SLICE: tl.constexpr) -> tl.tensor:
    return stats + tl.program_id(0) * ((VOCAB + SLICE - 1) // SLICE * _STATS_SIZE)


@triton.jit
def _column(
    stats: tl.tensor,
    COLUMN: tl.constexpr,
    OTHER: tl.constexpr,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """One statistic of every slice of a row."""
    number = tl.arange(0, SLICES)
    return tl.load(stats + number * _STATS_SIZE + COLUMN, number * SLICE < VOCAB, OTHER)


@triton.jit
def _apply_biases_and_penalties(
    row: tl.tensor, inputs: tl.tensor, request: tl.tensor, SLICE: tl.constexpr
) -> None:
    """Change this program's slice. The barriers order what different threads write."""
    tl.debug_barrier()
    listed = inputs + tl.load(request + SAMPLING_BIASES)
    count = tl.load(request + SAMPLING_NUM_BIASES)
    for first in range(0, count, SLICE):
        i = first + tl.arange(0, SLICE)
        ids = tl.load(listed + i, i < count, 0)
        own = (i < count) & (ids // SLICE == tl.program_id(1))
        bias = tl.load(listed + count + i, own, 0).to(tl.float32, bitcast=True)
        tl.store(row + ids, _comparable(tl.load(row + ids, own, 0.0) + bias), own)
    tl.debug_barrier()
    listed, count = inputs + tl.load(request + SAMPLING_SEEN), tl.load(request + SAMPLING_NUM_SEEN)
    for first in range(0, count, SLICE):
        i = first + tl.arange(0, SLICE)
        ids = tl.load(listed + i, i < count, 0)
        own = (i < count) & (ids // SLICE == tl.program_id(1))
        times = tl.load(listed + count + i, own, 0)
        x, repetition = tl.load(row + ids, own, 0.0), _float(request + SAMPLING_REPETITION)
        x = tl.where(x > 0, tl.div_rn(x, tl.zeros_like(x) + repetition), x * repetition)
        x -= _float(request + SAMPLING_FREQUENCY) * times.to(tl.float32)
        x -= tl.where(times > 0, _float(request + SAMPLING_PRESENCE), 0.0)
        tl.store(row + ids, _comparable(x), own)
    tl.debug_barrier()


@triton.jit
def adjust_logits(
    logits: tl.tensor,
    cap: tl.tensor,
    adjusted: tl.tensor,
    stats: tl.tensor,
    inputs: tl.tensor,
    requests: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    number = tl.program_id(0).to(tl.int64)
    request = requests + number * REQUEST_SIZE
    if tl.load(request + REQUEST_KIND) == 0:
        return
    raw, row = logits + number * VOCAB, adjusted + number * VOCAB
    own = _row_stats(stats, VOCAB, SLICE) + tl.program_id(1) * _STATS_SIZE
    ids = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    x = _read(raw, ids, VOCAB)
    if cap is not None:
        x = tl.where(ids < VOCAB, soft_cap(x, cap), -INFINITY)
        tl.debug_barrier()  # in a small slice, several threads read each logit
        tl.store(raw + ids, x, ids < VOCAB)
    raw_max = tl.max(x, 0)
    broken = tl.max(tl.where((tl.abs(x) < INFINITY) | (ids >= VOCAB), 0.0, 1.0), 0)
    tl.store(own + _BROKEN, broken)
    tl.store(own + _RAW_MAX, raw_max)
    tl.store(own + _RAW_SUM, tl.sum(tl.exp(x - raw_max), 0))

    allowed = tl.load(request + SAMPLING_ALLOWED)
    words = tl.load(inputs + allowed + ids // 32, ids < tl.where(allowed > 0, VOCAB, 0), -1)
    x = tl.where((words >> (ids % 32)) & 1 == 1, x, -INFINITY)
    tl.store(row + ids, x, ids < VOCAB)
    if tl.load(request + SAMPLING_NUM_BIASES) + tl.load(request + SAMPLING_NUM_SEEN) > 0:
        _apply_biases_and_penalties(row, inputs, request, SLICE)
        x = _read(row, ids, VOCAB)
    largest, token = _argmax(x, ids)
    tl.store(own + _MAX, largest)
    tl.store(own + _ARGMAX, token.to(tl.float64))


@triton.jit
def _distribution(request: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, ...]:
    return largest, _float(request + SAMPLING_TEMPERATURE), _float(request + SAMPLING_MIN_P)


@triton.jit
def _weights(x: tl.tensor, floor: tl.tensor, distribution: tl.tuple) -> tl.tensor:
    """The probabilities of the logits from `floor` up, times a factor that makes the largest 1."""
    largest, temperature, min_p = distribution
    weights = tl.where(x == largest, 1.0, tl.exp((x - largest) * (1 / temperature)))
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _cut(
    lists: tl.tuple,
    pivot: tl.tensor,
    distribution: tl.tuple,
    COUNT: tl.constexpr,
    SLICE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each list's number or weight of logits from `pivot` up, their least, and the next below.

    `lists` holds the lists' addresses and lengths, each [lists, 1].
    """
    starts, lengths = lists
    WIDTH: tl.constexpr = SLICE // starts.shape[0]
    share = tl.zeros((starts.shape[0], WIDTH), tl.float32)
    above, below = share + INFINITY, share - INFINITY
    for first in range(0, tl.max(lengths), WIDTH):
        i = first + tl.arange(0, WIDTH)[None, :]
        x = tl.load(starts + i, i < lengths, -INFINITY)
        share += tl.where(x >= pivot, 1.0, 0.0) if COUNT else _weights(x, pivot, distribution)
        above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
        below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
    return tl.sum(share.to(tl.float64), 1), tl.min(above), tl.max(below)


@triton.jit
def _threshold(
    lists: tl.tuple,
    goal: tl.tensor,
    floor: tl.tensor,
    high: tl.tensor,
    distribution: tl.tuple,
    COUNT: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """The largest logit that, with those above it, makes up the goal's number or weight.

    Each pass halves the interval and then moves its end on to a logit that is really there, so
    the search ends after some ten passes where the logits near the threshold are far apart.
    """
    low = _cut(lists, floor, distribution, COUNT, SLICE)[1]
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        shares, above, below = _cut(lists, pivot, distribution, COUNT, SLICE)
        enough = tl.sum(shares, 0) >= goal
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit
def filter_logits(
    adjusted: tl.tensor,
    candidates: tl.tensor,
    stats: tl.tensor,
    requests: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    number, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SLICE
    request = requests + number * REQUEST_SIZE
    if _float(request + SAMPLING_TEMPERATURE) == 0:  # so too in padding, and for a score
        return
    stats = _row_stats(stats, VOCAB, SLICE)
    if tl.max(_column(stats, _BROKEN, 0.0, VOCAB, SLICE, SLICES), 0) > 0:
        return
    own, row = stats + tl.program_id(1) * _STATS_SIZE, adjusted + number * VOCAB
    largest = tl.max(_column(stats, _MAX, -INFINITY, VOCAB, SLICE, SLICES), 0).to(tl.float32)
    distribution, floor = _distribution(request, largest), tl.full((), -_LARGEST, tl.float32)
    x = _read(row, first + tl.arange(0, SLICE), VOCAB)
    weights = _weights(x, floor, distribution)
    tl.store(own + _WEIGHT, tl.sum(weights.to(tl.float64), 0))

    top_k, top_p = tl.load(request + SAMPLING_TOP_K), _float(request + SAMPLING_TOP_P)
    if (top_k > 0) & (top_k < VOCAB):
        # One of the row's top k is also among its own slice's.
        one = tl.zeros((1, 1), tl.int32)
        lists = row + first + one, tl.minimum(VOCAB - first, SLICE) + one
        high = tl.load(own + _MAX).to(tl.float32)
        floor = _threshold(lists, top_k.to(tl.float64), floor, high, distribution, True, SLICE)
        kept = (x >= floor) & (weights > 0)
    else:
        # All lighter tokens together weigh less than the share that top-p leaves out.
        kept = weights >= tl.where(top_p < 1, (1 - top_p) / VOCAB, INFINITY)
    places = tl.cumsum(kept.to(tl.int32), 0) - 1
    tl.store(candidates + number * VOCAB + first + places, x, kept)
    tl.store(own + _CANDIDATES, tl.sum(kept.to(tl.int32), 0).to(tl.float64))


@triton.jit
def _pick(weights: tl.tensor, goal: tl.tensor) -> tuple[tl.tensor, ...]:
    """The last entry of any weight whose predecessors weigh at most `goal`, and what is left."""
    i, preceding = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    possible = weights > 0
    # Rounding may put even the first entry past the goal, which must not leave nothing to pick.
    earliest = tl.min(tl.where(possible, i, weights.shape[0] - 1), 0)
    index = tl.max(tl.where(possible & (preceding <= goal), i, earliest), 0)
    return index, goal - tl.sum(tl.where(i == index, preceding, 0.0), 0)


@triton.jit
def _sample(
    row: tl.tensor,
    candidates: tl.tensor,
    stats: tl.tensor,
    request: tl.tensor,
    largest: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    distribution, floor = _distribution(request, largest), tl.full((), -_LARGEST, tl.float32)
    lengths = _column(stats, _CANDIDATES, 0.0, VOCAB, SLICE, SLICES).to(tl.int32)
    lists = candidates + tl.arange(0, SLICES)[:, None] * SLICE, lengths[:, None]
    shares = _column(stats, _WEIGHT, 0.0, VOCAB, SLICE, SLICES)
    top_k, top_p = tl.load(request + SAMPLING_TOP_K), _float(request + SAMPLING_TOP_P)
    if (top_k > 0) & (top_k < VOCAB):
        floor = _threshold(lists, top_k.to(tl.float64), floor, largest, distribution, True, SLICE)
        shares = _cut(lists, floor, distribution, False, SLICE)[0]
    if top_p < 1:
        goal = top_p.to(tl.float64) * tl.sum(shares, 0)
        floor = _threshold(lists, goal, floor, largest, distribution, False, SLICE)
        shares = _cut(lists, floor, distribution, False, SLICE)[0]
    uniform = tl.load((request + SAMPLING_UNIFORM).to(tl.pointer_type(tl.float64)))
    chosen, rest = _pick(shares, uniform * tl.sum(shares, 0))
    x = _read(row, chosen * SLICE + tl.arange(0, SLICE), VOCAB)
    return chosen * SLICE + _pick(_weights(x, floor, distribution).to(tl.float64), rest)[0]


@triton.jit
def _write_logprobs(
    logits: tl.tensor,
    stats: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    result: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    maxima = _column(stats, _RAW_MAX, -INFINITY, VOCAB, SLICE, SLICES).to(tl.float32)
    sums = _column(stats, _RAW_SUM, 0.0, VOCAB, SLICE, SLICES).to(tl.float32)
    largest, own = tl.max(maxima, 0), tl.load(logits + token)
    log_total = tl.log(tl.sum(sums * tl.exp(maxima - largest), 0))
    tl.store(result + RESULT_LOGPROB, (own - largest - log_total).to(tl.int32, bitcast=True))
    larger = tl.zeros((SLICE,), tl.int32)
    for first in range(0, tl.where(own < largest, VOCAB, 0), SLICE):
        larger += tl.where(_read(logits, first + tl.arange(0, SLICE), VOCAB) > own, 1, 0)
    tl.store(result + RESULT_RANK, 1 + tl.sum(larger, 0))

    # The next likeliest token is in the slice whose remaining maximum is largest.
    last, last_id = tl.full((), INFINITY, tl.float32), 0
    for place in range(count):
        number = _argmax(maxima, tl.arange(0, SLICES))[1]
        ids = number * SLICE + tl.arange(0, SLICE)
        x = _read(logits, ids, VOCAB)
        x = tl.where((x < last) | ((x == last) & (ids > last_id)), x, -INFINITY)
        last, last_id = _argmax(x, ids)
        remaining = tl.max(tl.where(ids == last_id, -INFINITY, x), 0)
        maxima = tl.where(tl.arange(0, SLICES) == number, remaining, maxima)
        logprob = (last - largest - log_total).to(tl.int32, bitcast=True)
        tl.store(result + RESULT_TOP_IDS + place, last_id)
        tl.store(result + RESULT_TOP_LOGPROBS + place, logprob)


@triton.jit
def sample_rows(
    logits: tl.tensor,
    adjusted: tl.tensor,
    candidates: tl.tensor,
    stats: tl.tensor,
    requests: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    number = tl.program_id(0).to(tl.int64)
    request, result = requests + number * REQUEST_SIZE, results + number * RESULT_SIZE
    kind = tl.load(request + REQUEST_KIND)
    if kind == 0:
        return
    stats, first = _row_stats(stats, VOCAB, SLICE), number * VOCAB
    largest, token = _argmax(
        _column(stats, _MAX, -INFINITY, VOCAB, SLICE, SLICES).to(tl.float32),
        _column(stats, _ARGMAX, 0.0, VOCAB, SLICE, SLICES).to(tl.int32),
    )
    broken = tl.max(_column(stats, _BROKEN, 0.0, VOCAB, SLICE, SLICES), 0) > 0
    if broken | (largest == -INFINITY):
        token = -1
    elif kind != SAMPLE:
        token = tl.load(request + REQUEST_TARGET)
    elif _float(request + SAMPLING_TEMPERATURE) > 0:
        row, listed = adjusted + first, candidates + first
        token = _sample(row, listed, stats, request, largest, VOCAB, SLICE, SLICES)
    tl.store(result + RESULT_TOKEN, token)
    count = tl.minimum(tl.load(request + REQUEST_LOGPROBS), VOCAB)
    if (token >= 0) & (count >= 0):
        _write_logprobs(logits + first, stats, token, count, result, VOCAB, SLICE, SLICES)
