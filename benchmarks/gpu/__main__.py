"""Tests and measures the cuda backend in stages, each in a process of its own: `make test-gpu`.

No stage depends on another, each is stopped before five minutes are over, and every line is added
to RESULTS/results.txt as it is printed. So a run that is cut short keeps what it has found.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ROOT / "build/gpu-packages"  # from `make gpu-packages`
STAGE_SECONDS = 290


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.gpu.{name}", *arguments]


def _pytest(marks: str, *names: str, workers: int = 0) -> list[str]:
    """Most of a test's time on a GPU goes into compiling, which workers do side by side."""
    options = ["-v", "--tb=short", "--confcutdir=tests/backends", "-m", marks]
    options += [f"--numprocesses={workers}"] if workers and find_spec("xdist") else []
    files = [f"tests/backends/cuda/test_{name}.py" for name in names]
    return [sys.executable, "-m", "pytest", *options, *files]


STAGES = {
    "headline": _module("decode", "headline"),
    "serve": _module("serve"),
    "attention": _module("attention"),
    "operators": _pytest("", "operators", "formats", "cuda_attention", "flash", workers=8),
    "engine": _pytest("not slow", "steps", "start_up", "engine"),
    "server": _pytest("", "server", workers=6),
    "fast-paths": _module("decode", "fast-paths"),
    "sweep": _module("sweep"),
    "families": _pytest("slow", "families", "engine", workers=8),
    "shapes": _module("decode", "shapes"),
    "peers": _module("peers"),
}


def run_stage(name: str, command: list[str], results: Path, seconds: float) -> bool:
    paths = [str(ROOT / "src"), str(ROOT), str(PACKAGES), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    variables |= {"RINGSERVE_TEST_GPU": "1", "RINGSERVE_GPU_RESULTS": str(results.resolve())}
    began = time.monotonic()
    with (
        (results / "results.txt").open("a") as log,
        subprocess.Popen(
            command,
            **{"cwd": ROOT, "env": os.environ | variables, "start_new_session": True},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"},
        ) as process,
    ):
        _report(log, f"== {name}\n")
        copier = threading.Thread(target=lambda: [_report(log, line) for line in process.stdout])
        copier.start()
        try:
            verdict = f"FAILED with status {status}" if (status := process.wait(seconds)) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED at its time limit"
        finally:
            with suppress(ProcessLookupError):  # what it started must not keep the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)
            copier.join()
        _report(log, f"== {name}: {verdict}, after {time.monotonic() - began:.0f} s\n\n")
    return verdict == "ok"


def _report(log: TextIO, text: str) -> None:
    for file in (sys.stdout, log):
        print(text, end="", file=file, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(STAGES)}")
    args.results.mkdir(parents=True, exist_ok=True)
    names = args.stages or STAGES
    passed = [run_stage(name, STAGES[name], args.results, STAGE_SECONDS) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
