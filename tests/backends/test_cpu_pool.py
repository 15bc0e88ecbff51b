"""The thread pool under ThreadSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' affinity")
def test_every_task_runs_once_whoever_leads_and_no_thread_stays_pinned(tmp_path):
    sources = [CSRC / f"{name}.cpp" for name in ("placement", "stack", "thread_pool")]
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", f"-I{CSRC}", "-o", tmp_path / "pool"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "pool.cpp", *sources], check=True)
    assert subprocess.check_output(tmp_path / "pool", text=True).split() == 3 * ["sound"]
