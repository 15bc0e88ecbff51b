"""Compares each kernel with the torch backend on the CPU, on small inputs."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ringserve.backends.cuda import checks
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.checks import Harness
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.protocol import BackendOptions
from ringserve.backends.torch import TorchBackend
from ringserve.config import CacheLayout, KvCacheSpec, StateSpec

# Of the error's norm against the result's. Rounding to bfloat16 makes about 0.005, and a kernel
# that is wrong at all is seldom below 0.1.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Check:
    run: Callable[[Harness], list[Tensor]]
    each_head_size: bool = False  # if not, it runs with the first layer group's alone


# A check uses only its own kernels and those above it, so the first that fails is to blame.
CHECKS = {
    "transfer_words": Check(checks.transfer),
    "gather_rows": Check(checks.gather),
    "add_norm_rows": Check(checks.add_norm),
    "add_rows": Check(checks.add),
    "convert_rows": Check(checks.plain_matmul),
    "scaled_matmul": Check(checks.output_head),
    "scaled_matmul (block scales)": Check(partial(checks.fp8_matmul, group=128)),
    "scaled_matmul (4 bits)": Check(checks.four_bit_matmul),
    "gate_rows": Check(checks.gate),
    "the experts' kernels": Check(checks.experts),
    "grouped_matmul (4 bits)": Check(checks.four_bit_experts),
    "head_matmul": Check(checks.head_matmul),
    "the recurrent kernels": Check(checks.recurrent),
    "rope_and_store": Check(checks.store, True),
    "norm_queries": Check(checks.norm_queries),
    "copy_slots": Check(checks.copy_slots),
    "zero_blocks": Check(checks.zero_blocks),
    "paged_attention (prefill)": Check(checks.prefill, True),
    "paged_attention (decode)": Check(partial(checks.decode, context=20), True),
    "merge_splits": Check(partial(checks.decode, context=200), True),
    "probe_attention": Check(checks.probe),
    "the sampling kernels": Check(checks.sample),
}


def find_failure(options: BackendOptions, device: Device, choices: KernelChoices) -> str | None:
    """The first of the kernels that every step needs to fail, and how."""
    options = replace(options, enforce_eager=True)
    latent = model_layout(options).groups[0].latent_size > 0
    needed: dict[object, bool] = {
        checks.experts: options.has_experts,
        checks.four_bit_matmul: options.has_four_bits,
        checks.four_bit_experts: options.has_four_bits and options.has_experts,
        checks.head_matmul: latent,
        checks.norm_queries: not latent,
        checks.recurrent: model_layout(options).state is not None,
    }
    for name, check in CHECKS.items():
        if not needed.get(check.run, True):
            continue
        # In int8 the plain matmul would need the kernel that is checked after it.
        own = replace(options, quantization=None) if name == "convert_rows" else options
        if symptom := run_check(check, own, device, choices):
            return f"{name} {symptom}"
    return None


def run_check(
    check: Check, options: BackendOptions, device: Device, choices: KernelChoices
) -> str | None:
    """The symptom, if it fails. It has the model's dtype and cache format, but not its weights."""
    small = replace(
        options, max_tokens=checks.MAX_TOKENS, max_logits_requests=checks.MAX_LOGITS_REQUESTS
    )
    for layout, rotary in list(_layouts(options))[: None if check.each_head_size else 1]:
        if check.run is checks.recurrent:
            layout = _with_small_state(layout, model_layout(options).state)
        tested = Harness(CudaBackend(small, device, choices), layout, rotary)
        symptom = _compare(check, tested, Harness(TorchBackend(small), layout, rotary))
        if not options.enforce_eager:
            del tested
            gc.collect()  # its graphs must go now, and not in the middle of a later capture
        if symptom:
            return symptom
    return None


def model_layout(options: BackendOptions) -> CacheLayout:
    spec = KvCacheSpec(num_layers=1, num_kv_heads=2, head_size=64)
    return options.layout or CacheLayout((spec,), 16, options.dtype)


def _layouts(options: BackendOptions) -> Iterator[tuple[CacheLayout, int]]:
    layout = model_layout(options)
    shapes = [(spec.head_size, spec.latent_size) for spec in layout.groups]
    pairs = zip(shapes, options.rotary_sizes or [size for size, _ in shapes], strict=True)
    for (size, latent), rotary in dict.fromkeys(pairs):
        kv_heads = 1 if latent else 2
        spec = KvCacheSpec(num_layers=1, num_kv_heads=kv_heads, head_size=size, latent_size=latent)
        yield replace(layout, groups=(spec,), state=None, state_blocks=0), rotary


def _with_small_state(layout: CacheLayout, state: StateSpec | None) -> CacheLayout:
    """One layer, with the model's taps and head sizes."""
    assert state is not None
    state = replace(state, num_layers=1, channels=64)
    if state.value_heads:
        channels = 2 * (state.key_size + state.value_size)
        state = replace(state, key_heads=1, value_heads=2, channels=channels)
    blocks = math.ceil(state.num_bytes / layout.block_bytes)
    return replace(layout, state=state, state_blocks=blocks)


def _compare(check: Check, tested: Harness, reference: Harness) -> str | None:
    expected = check.run(reference)
    try:
        found = check.run(tested)
    except Exception as error:  # most likely from a compiler; the inputs are our own
        lines = str(error).strip().splitlines() or [""]
        line = lines[0] if lines[0].startswith("CUDA") else lines[-1]
        return f"raised {type(error).__name__} ({line})"
    for got, wanted in zip(found, expected, strict=True):
        if got.shape != wanted.shape:
            return "gave a result of the wrong size"
        if got.equal(wanted):  # also a result of zeros, which has no relative error
            continue
        if not wanted.is_floating_point():
            return "differs from the torch backend in what must be exact"
        if not (share := float((got - wanted).norm() / wanted.norm())) <= _TOLERANCE:
            return f"differs from the torch backend by {share:.1%}"
    return None
