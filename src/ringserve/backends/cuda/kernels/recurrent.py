"""The recurrent layers: a convolution over the log and the new tokens, and the delta rule.

A state is the float32 words of its blocks in order. A layer's part is its log, and then a
[key size, _STRIP] strip of a value head's matrix for each program of the delta rule.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends import protocol
from ringserve.backends.cuda.kernels.launch import (
    Launch,
    ceil_div,
    launch_with,
    power_of_two,
    wait_for_previous_kernel,
)
from ringserve.backends.cuda.kernels.records import (
    RUN_ADVANCE,
    RUN_LAG,
    RUN_LOG_ROW,
    RUN_ROW,
    RUN_SIZE,
    RUN_TABLE,
    RUN_TOKENS,
)
from ringserve.backends.protocol import RecurrentLayer
from ringserve.config import StateSpec

_STRIP = 16  # one warp then holds its part of a matrix in registers
_CONV_ROWS, _CONV_COLUMNS = 4, 128
_L2_NORM_EPS = tl.constexpr(protocol.L2_NORM_EPS)


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The launches of one layer."""

    spec: StateSpec
    layer: RecurrentLayer
    pool: Tensor  # float32 [plane, block, words]
    inputs: Tensor
    runs: Tensor

    def convolve(self, x: Tensor, gates: Tensor | None, out: Tensor) -> Launch:
        """Without `gates`, this is the whole short convolution.

        With them, `out` gets what `delta_rule` reads: for each run, `spec.lag` rows for the tokens
        that it replays and then its own, each with the activated channels and the gates.
        """
        return self._launch(
            causal_conv,
            (ceil_div(self.spec.log_width, _CONV_COLUMNS),),
            x=x,
            gates=gates,
            weights=self.layer.conv,
            bias=self.layer.conv_bias,
            out=out,
            X_STRIDE=x.stride(0),
            TAPS=self.spec.taps,
            ROWS=_CONV_ROWS,
            COLUMNS=_CONV_COLUMNS,
        )

    def delta_rule(self, convolved: Tensor, out: Tensor) -> Launch:
        spec = self.spec
        return self._launch(
            gated_delta_rule,
            (spec.value_heads, spec.value_size // _STRIP),
            convolved=convolved,
            decay_rates=self.layer.decay_rates,
            decay_bias=self.layer.decay_bias,
            out=out,
            KEY_HEADS=spec.key_heads,
            VALUE_HEADS=spec.value_heads,
            KEY_SIZE=spec.key_size,
            VALUE_SIZE=spec.value_size,
            SPAN=power_of_two(spec.key_size),
            STRIP=_STRIP,
            num_warps=ceil_div(power_of_two(spec.key_size), 64),
        )

    def _launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> Launch:
        spec, (planes, num_blocks, words) = self.spec, self.pool.shape
        common: dict[str, Any] = {"pool": self.pool, "inputs": self.inputs, "runs": self.runs}
        common |= {"num_blocks": num_blocks, "first_word": self.layer.index * spec.layer_floats}
        common |= {"PLANES": planes, "WORDS": words, "CHANNELS": spec.channels, "LAG": spec.lag}
        common |= {"LOG_ROWS": spec.log_rows, "WIDTH": spec.log_width}
        return launch_with(kernel, (len(self.runs) // int(RUN_SIZE), *grid), common, **arguments)


@triton.jit
def state_offsets(
    table: tl.tensor,
    word: tl.tensor,
    live: tl.tensor,
    num_blocks: tl.tensor,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    block = tl.load(table + word // (PLANES * WORDS), live, 0)
    return ((word // WORDS % PLANES).to(tl.int64) * num_blocks + block) * WORDS + word % WORDS


@triton.jit
def load_inputs(
    x: tl.tensor,
    gates: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some of the step's tokens, as the log holds them."""
    is_channel = column < CHANNELS
    own = x + row * X_STRIDE + column
    values = tl.load(own, live & is_channel, 0.0).to(tl.float32)
    if gates is None:
        values *= tl.load(own + 2 * CHANNELS, live, 0.0).to(tl.float32)
    else:
        gate = gates + row * (WIDTH - CHANNELS) + (column - CHANNELS)
        values += tl.load(gate, live & (column >= CHANNELS), 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["num_blocks", "first_word"])
def causal_conv(
    x: tl.tensor,
    gates: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    inputs: tl.tensor,
    runs: tl.tensor,
    num_blocks: tl.tensor,
    first_word: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    LAG: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    run = runs + tl.program_id(0) * RUN_SIZE
    count, first_row = tl.load(run + RUN_TOKENS), tl.load(run + RUN_ROW).to(tl.int64)
    table, log_row = inputs + tl.load(run + RUN_TABLE), tl.load(run + RUN_LOG_ROW) + LOG_ROWS
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_channel = column < CHANNELS
    if gates is None:
        start, out_row = 0, first_row
    else:
        start, out_row = -tl.load(run + RUN_LAG), first_row + (tl.program_id(0) + 1) * LAG

    for first in range(start, count, ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        live = (token < count) & (column < WIDTH)
        y = tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            t = token + (tap + 1 - TAPS)
            word = first_word + (log_row + t) % LOG_ROWS * WIDTH + column
            logged = live & (t < 0)
            at = state_offsets(table, word, logged, num_blocks, PLANES, WORDS)
            values = tl.load(pool + at, logged, 0.0) + load_inputs(
                x, gates, first_row + t, column, live & (t >= 0), X_STRIDE, CHANNELS, WIDTH
            )
            y += values * tl.load(weights + tap * CHANNELS + column, is_channel, 0.0)
        if bias is not None:
            y += tl.load(bias + column, is_channel, 0.0)
        if gates is None:
            y *= tl.load(x + (first_row + token) * X_STRIDE + CHANNELS + column, live, 0.0)
        else:  # the last tap's values are the token's own
            y = tl.where(is_channel, y / (1 + tl.exp(-y)), values)
        tl.store(out + (out_row + token) * WIDTH + column, y.to(out.dtype.element_ty), live)

    tl.debug_barrier()  # all threads have read the log
    for first in range(tl.maximum(count - LOG_ROWS, 0), count, ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        live = (token < count) & (column < WIDTH)
        word = first_word + (log_row + token) % LOG_ROWS * WIDTH + column
        newest = load_inputs(x, gates, first_row + token, column, live, X_STRIDE, CHANNELS, WIDTH)
        tl.store(pool + state_offsets(table, word, live, num_blocks, PLANES, WORDS), newest, live)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x / tl.sqrt(tl.sum(x * x) + _L2_NORM_EPS)


@triton.jit(do_not_specialize=["num_blocks", "first_word"])
def gated_delta_rule(
    convolved: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    inputs: tl.tensor,
    runs: tl.tensor,
    num_blocks: tl.tensor,
    first_word: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAG: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    STRIP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    run, head = runs + tl.program_id(0) * RUN_SIZE, tl.program_id(1)
    count, lag = tl.load(run + RUN_TOKENS), tl.load(run + RUN_LAG)
    if count == 0:
        return
    first_row, table = tl.load(run + RUN_ROW).to(tl.int64), inputs + tl.load(run + RUN_TABLE)
    stored_at = tl.load(run + RUN_ADVANCE) - lag
    rate, shift = tl.load(decay_rates + head), tl.load(decay_bias + head)

    i, j = tl.arange(0, SPAN), tl.arange(0, STRIP)
    first_value = head * VALUE_SIZE + tl.program_id(2) * STRIP
    word = first_word + LOG_ROWS * WIDTH + first_value * KEY_SIZE + i[:, None] * STRIP + j[None, :]
    live = (i[:, None] < KEY_SIZE) & (j[None, :] < STRIP)
    cells = pool + state_offsets(table, word, live, num_blocks, PLANES, WORDS)
    matrix = tl.load(cells, live, 0.0)

    query = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + i
    for t in range(-lag, count):
        row = convolved + (first_row + (tl.program_id(0) + 1) * LAG + t) * WIDTH
        q = unit_length(tl.load(row + query, i < KEY_SIZE, 0.0)) * KEY_SIZE**-0.5
        k = unit_length(tl.load(row + KEY_HEADS * KEY_SIZE + query, i < KEY_SIZE, 0.0))
        v = tl.load(row + 2 * KEY_HEADS * KEY_SIZE + first_value + j)
        beta = 1 / (1 + tl.exp(-tl.load(row + CHANNELS + head)))
        a = tl.load(row + CHANNELS + VALUE_HEADS + head) + shift
        matrix *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        matrix += k[:, None] * (beta * (v - tl.sum(k[:, None] * matrix, 0)))[None, :]
        if t >= 0:
            target = out + (first_row + t) * (VALUE_HEADS * VALUE_SIZE) + first_value + j
            tl.store(target, tl.sum(q[:, None] * matrix, 0))
        if t + 1 == stored_at:
            tl.store(cells, matrix, live)
