"""Compares each kernel with the torch backend on the CPU, on small inputs."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ringserve.backends.cuda import trials
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.trials import Bench
from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.backends.torch import TorchBackend
from ringserve.config import CacheLayout

SCALED_MM = "torch._scaled_mm"
GRAPHS = "CUDA graph replay"
# Of the error's norm against the result's. Rounding to bfloat16 makes about 0.005, and a kernel
# that is wrong at all is seldom below 0.1.
_TOLERANCE = 0.03

Trial = Callable[[Bench], list[Tensor]]
# A trial uses only its own kernel and those above it, so the first that fails is to blame.
TRIALS: dict[str, Trial] = {
    "gather_rows": trials.gather,
    "add_norm_rows": trials.add_norm,
    "convert_rows": trials.plain_product,
    "scaled_matmul": trials.output_head,
    "scaled_matmul (block scales)": partial(trials.fp8_product, group=128),
    SCALED_MM: partial(trials.fp8_product, group=256),
    "gate_rows": trials.gate,
    "rope_and_store": trials.store,
    "norm_queries": trials.norm_queries,
    "copy_slots": trials.copy_slots,
    "zero_blocks": trials.zero_blocks,
    "paged_attention (prefill)": trials.prefill,
    "paged_attention (decode)": partial(trials.decode, context=40),
    "merge_splits": partial(trials.decode, context=200),
    "probe_attention": trials.probe,
    "sample_rows": trials.sample,
    GRAPHS: trials.replay,
}


@dataclass(frozen=True)
class Fault:
    name: str
    symptom: str


def find_faults(options: BackendOptions, device: Device, scaled_mm: bool) -> Iterator[Fault]:
    """The trials use the model's dtype, head size and cache format, but none of its weights."""
    small = replace(
        options, max_tokens=trials.MOST_TOKENS, max_logits_requests=trials.MAX_LOGITS_REQUESTS
    )
    layout = options.layout or CacheLayout((None,), 1, 2, 64, 16, options.dtype)
    layout = replace(layout, group_windows=(None,), layers_per_group=1, num_kv_heads=2)
    for name, trial in TRIALS.items():
        if (name == SCALED_MM and not scaled_mm) or (name == GRAPHS and options.enforce_eager):
            continue
        own = replace(small, enforce_eager=name != GRAPHS)
        if trial is trials.plain_product:  # in int8 it would need the kernel below it
            own = replace(own, quantization=None)
        bench = partial(Bench, layout=layout, rotary=options.rotary_size or layout.head_size)
        tested: Backend = CudaBackend(own, device, scaled_mm=name == SCALED_MM)
        symptom = _compare(trial, bench(tested), bench(TorchBackend(own)))
        del tested
        if symptom is not None:
            yield Fault(name, symptom)
    gc.collect()  # the trial's graph must go now, and not in the middle of a later capture


def _compare(trial: Trial, tested: Bench, reference: Bench) -> str | None:
    expected = trial(reference)
    try:
        found = trial(tested)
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
