"""Moves users' data between pinned memory and the GPU, unseen by the driver.

The driver puts a small copy's bytes into its command buffer, and stages pageable memory in
buffers of its own. Neither can be wiped. A kernel reads and writes pinned memory in place.
"""

import triton
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.kernels.launch import Launch, ceil_div, launch

_TILE = 2048


def transfer(source: Tensor, target: Tensor) -> Launch:
    """Both are int32 [rows, words]. Keep the pinned one until the launch has run."""
    rows, words = source.shape
    return launch(
        transfer_words,
        (ceil_div(words, _TILE), rows),
        **{"source": source, "source_stride": source.stride(0), "words": words},
        **{"target": target, "target_stride": target.stride(0), "TILE": _TILE},
    )


@triton.jit(do_not_specialize=["source_stride", "target_stride", "words"])
def transfer_words(
    source: tl.tensor,
    source_stride: tl.int64,
    target: tl.tensor,
    target_stride: tl.int64,
    words: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, i = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(source + row * source_stride + i, i < words)
    tl.store(target + row * target_stride + i, values, i < words)
