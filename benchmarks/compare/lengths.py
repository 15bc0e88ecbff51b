"""Time per token against the length of a stream."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks.compare.settings import OURS, Setting
from ringserve.measure.workload import BenchSubject, Workload

LENGTHS = (128, 1024, 2048, 3072, 4096, 6144, 8064, 12288, 16384)
TOKENS = 96  # timed at each length
RUN = 12  # the fastest run of this many tokens is reported

Lines = dict[Setting, dict[int, float]]  # milliseconds by length


async def time_at_lengths(
    subjects: dict[Setting, BenchSubject], workload: Workload, trained_context: int
) -> Lines:
    """A peer's line ends with the model's trained context, since it keeps every token."""
    ids = workload.ids(max(LENGTHS), "context")
    lines: Lines = defaultdict(dict)
    for length in LENGTHS:
        going = [s for s in subjects if s.engine == OURS or length + TOKENS < trained_context]
        for setting in going:
            await subjects[setting].fill(ids[:length], TOKENS)
        for setting in going:
            arrivals = await subjects[setting].decode(TOKENS + 1)
            # Lengths cannot be measured in alternation, so a median would follow the host's load.
            lines[setting][length] = 1e3 * min(b - a for a, b in pairwise(arrivals[::RUN])) / RUN
            print(f"{setting} at {length:,}: {lines[setting][length]:.2f} ms", flush=True)
    return lines


def draw(lines: Lines, depth: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for setting, points in lines.items():
        style = "o-" if setting.engine == OURS else ".--"
        axes.plot(list(points), list(points.values()), style, label=str(setting), markersize=4)
    axes.axvline(depth, color="0.75", linewidth=1, zorder=0)
    axes.annotate(
        " the ring is full", (depth, 0.02), xycoords=("data", "axes fraction"), color="0.4"
    )
    axes.set(
        xlabel="Tokens in the stream",
        ylabel=f"Milliseconds per token, best run of {RUN}",
        xlim=0,
        ylim=0,
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize="small", loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=100)
