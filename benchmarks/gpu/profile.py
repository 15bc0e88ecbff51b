"""Where a step's time goes on the GPU."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType


def print_profile(run: Callable[[int], object], steps: int) -> None:
    """Kernels overlap, so each is charged from the end of the one before it to its own end.

    One kernel serves several matmuls, which its neighbours tell apart.
    """
    with torch.profiler.profile() as profile:
        run(steps)
    on_gpu = (event for event in profile.events() if event.device_type == DeviceType.CUDA)
    ends = sorted((event.time_range.end, event.name[:22]) for event in on_gpu)
    times = defaultdict(list)
    for (began, before), (end, name), (_, after) in zip(ends, ends[1:], ends[2:], strict=False):
        times[name, before, after].append(end - began)
    print(f"{'kernel':24}{'after':24}{'before':24}calls  us each  us a step")
    for names, each in times.items():
        if calls := round(len(each) / steps):
            mean, label = sum(each) / len(each), "".join(f"{name:24}" for name in names)
            print(f"{label}{calls:5}{mean:9.1f}{mean * calls:11.0f}")
