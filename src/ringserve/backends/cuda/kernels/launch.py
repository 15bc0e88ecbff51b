"""A Triton kernel with its grid and its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc


@dataclass(slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # with Triton's own options, such as num_warps
    _again: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._again is not None:
            self._again()
            return
        binary = self.kernel.run(grid=self.grid, warmup=False, **self.arguments)
        if binary is not None:  # the interpreter has none
            # The arguments never change, so later steps need not look the binary up by them.
            values = [self.arguments[name] for name in self.kernel.arg_names]
            self._again = partial(binary[(*self.grid, 1, 1)[:3]], *values)

    def make_dependent(self) -> None:
        """Use programmatic dependent launch (PDL), which needs sm_90."""
        if "PDL" in self.arguments:
            self.arguments |= {"PDL": True, "launch_pdl": True}


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> Launch:
    if "PDL" in kernel.arg_names:
        arguments["PDL"] = False
    # Triton's default for fused multiply-adds differs between its versions.
    return Launch(kernel, grid, arguments | {"enable_fp_fusion": True})


def launch_with(
    kernel: Any, grid: tuple[int, ...], common: dict[str, Any], /, **arguments: Any
) -> Launch:
    """Parameters that `arguments` lacks are taken from `common`, which may have others too."""
    taken = {name: common[name] for name in kernel.arg_names if name in common}
    return launch(kernel, grid, **taken | arguments)


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """A kernel with a PDL argument calls this before it touches memory or returns."""
    if PDL:
        gdc.gdc_wait()
        gdc.gdc_launch_dependents()


@triton.jit
def prefetch_into_l2(addresses: tl.tensor, BYTES: tl.constexpr) -> None:
    """It may come before the wait. It needs sm_90, and addresses and sizes in multiples of 16."""
    sizes = tl.full(addresses.shape, BYTES, tl.int32)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [addresses, sizes], tl.int32, False, 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int = 1) -> int:
    """The smallest that holds `count`: every side of a Triton tile is one."""
    return max(least, 1 << (count - 1).bit_length())
