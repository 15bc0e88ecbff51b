"""Which kernels serve, and with which tile sizes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# {GPU name: {case: {parameter: value}}}, written by `python -m benchmarks.gpu sweep`.
TUNING_FILE = Path(__file__).with_name("tuning.json")

Parameters = dict[str, int]


class Tuning:
    """The parameters that were measured fastest on one GPU. Other cases keep their defaults."""

    def __init__(self, winners: Mapping[str, Parameters] | None = None) -> None:
        self.winners = dict(winners or {})
        self.candidates: dict[str, Mapping[str, Sequence[int]]] = {}  # of the cases asked about

    @classmethod
    def read(cls, gpu_name: str) -> "Tuning":
        return cls(json.loads(TUNING_FILE.read_text()).get(gpu_name))

    def choose(self, case: str, **candidates: Sequence[int]) -> Parameters:
        """A parameter's first candidate is its default, and the sweep tries the others."""
        self.candidates[case] = candidates
        winner = self.winners.get(case, {})
        return {
            name: winner[name] if winner.get(name) in values else values[0]
            for name, values in candidates.items()
        }


@dataclass(frozen=True, kw_only=True)
class KernelChoices:
    """Each switch replaces plain Triton by something faster. Start-up checks them one by one."""

    scaled_mm: bool = False  # FP8 matmuls by torch._scaled_mm
    cuda_decode: bool = False  # decode attention in CUDA C++
    flash_prefill: bool = False  # long chunks through torch's flash attention
    dependent_launch: bool = False  # a kernel is launched while the one before it runs
    tuning: Tuning = field(default_factory=Tuning)
