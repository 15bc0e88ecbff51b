"""Compares each kernel with the torch backend on the CPU, on small inputs."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ringserve.backends.cuda import checks
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.checks import Harness
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.backends.torch import TorchBackend
from ringserve.config import CacheLayout

SCALED_MM = "torch._scaled_mm"
GRAPHS = "CUDA graph replay"
# Of the error's norm against the result's. Rounding to bfloat16 makes about 0.005, and a kernel
# that is wrong at all is seldom below 0.1.
_TOLERANCE = 0.03

Check = Callable[[Harness], list[Tensor]]
# A check uses only its own kernel and those above it, so the first that fails is to blame.
CHECKS: dict[str, Check] = {
    "gather_rows": checks.gather,
    "add_norm_rows": checks.add_norm,
    "convert_rows": checks.plain_matmul,
    "scaled_matmul": checks.output_head,
    "scaled_matmul (block scales)": partial(checks.fp8_matmul, group=128),
    SCALED_MM: partial(checks.fp8_matmul, group=256),
    "gate_rows": checks.gate,
    "rope_and_store": checks.store,
    "norm_queries": checks.norm_queries,
    "copy_slots": checks.copy_slots,
    "zero_blocks": checks.zero_blocks,
    "paged_attention (prefill)": checks.prefill,
    "paged_attention (decode)": partial(checks.decode, context=40),
    "merge_splits": partial(checks.decode, context=200),
    "probe_attention": checks.probe,
    "sample_rows": checks.sample,
    GRAPHS: checks.replay,
}


@dataclass(frozen=True)
class CheckFailure:
    name: str
    symptom: str


def find_failures(
    options: BackendOptions, device: Device, scaled_mm: bool
) -> Iterator[CheckFailure]:
    """The checks use the model's dtype, head size and cache format, but none of its weights."""
    small = replace(
        options, max_tokens=checks.MAX_TOKENS, max_logits_requests=checks.MAX_LOGITS_REQUESTS
    )
    layout = options.layout or CacheLayout((None,), 1, 2, 64, 16, options.dtype)
    layout = replace(layout, group_windows=(None,), layers_per_group=1, num_kv_heads=2)
    for name, check in CHECKS.items():
        if (name == SCALED_MM and not scaled_mm) or (name == GRAPHS and options.enforce_eager):
            continue
        own = replace(small, enforce_eager=name != GRAPHS)
        if check is checks.plain_matmul:  # in int8 it would need the kernel below it
            own = replace(own, quantization=None)
        harness = partial(Harness, layout=layout, rotary=options.rotary_size or layout.head_size)
        tested: Backend = CudaBackend(own, device, scaled_mm=name == SCALED_MM)
        symptom = _compare(check, harness(tested), harness(TorchBackend(own)))
        del tested
        if symptom is not None:
            yield CheckFailure(name, symptom)
    gc.collect()  # the check's graph must go now, and not in the middle of a later capture


def _compare(check: Check, tested: Harness, reference: Harness) -> str | None:
    expected = check(reference)
    try:
        found = check(tested)
    except Exception as error:  # most likely from Triton's compiler; the inputs are our own
        last_line = (str(error).strip().splitlines() or [""])[-1]
        return f"raised {type(error).__name__} ({last_line})"
    for got, wanted in zip(found, expected, strict=True):
        if got.shape != wanted.shape:
            return "gave a result of the wrong size"
        if not wanted.is_floating_point():
            if not got.equal(wanted):
                return "differs from the torch backend in what must be exact"
        elif not (share := float((got - wanted).norm() / wanted.norm())) <= _TOLERANCE:
            return f"differs from the torch backend by {share:.1%}"
    return None
