"""`make test-gpu` at a tiny size, with none of the packages that it promises to do without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu, gpu_peers
from ringserve.scheduling.ring import RingShape
from tests.backends.cuda.subjects import interpreter_only, open_device
from tests.backends.cuda.tiny import SETTINGS

pytestmark = interpreter_only
ROOT = Path(__file__).parents[3]
ABSENT = [
    *("fastapi", "huggingface_hub", "httpx", "hypothesis", "llguidance", "ml_dtypes", "psutil"),
    *("prometheus_client", "pydantic", "rich", "transformers", "uvicorn", "websockets", "yaml"),
    *("pytest_timeout", "ringserve.backends.cpu._native"),
]


def test_the_tests_and_the_benchmark_import_with_few_packages():
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import benchmarks.gpu, pytest; "
        "sys.exit(pytest.main('--collect-only -q --confcutdir=tests/backends tests/backends/cuda'"
        ".split()))"
    )
    environment = os.environ | {"RINGSERVE_TEST_GPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"TRITON_INTERPRET": "0", "PYTHONPATH": "src"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_operators.py::TestOperators::test_attention" in done.stdout


@pytest.mark.slow
def test_the_report(capsys, monkeypatch):
    monkeypatch.setattr("ringserve.backends.cuda.self_check.CHECKS", {})
    device = open_device()
    ring = RingShape(window=24, sinks=4, slack=16)
    load = gpu.Load(ring, most_sequences=3, most_tokens=16, utilization=0.04, steps=2, profile=True)
    gpu.report(device, {"8B": SETTINGS}, ["bf16", "fp8"], load, gpu.bandwidth(device, 1 << 20))
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:3] == "8B "]
    ours = [[mode, batch] for mode in ("graphs", "eager") for batch in "13"]
    assert [row[2:4] for row in rows] == [*ours, ["Transformers", "1"], *ours]
    assert all(float(row[4]) > 0 for row in rows)


@pytest.mark.slow
def test_a_peer_that_fails_costs_only_its_own_row(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}:{ROOT / 'src'}")
    figures = gpu_peers.measure(open_device(), gpu.SHAPES["8B"], "fp8", 28, 2)
    assert list(figures) == [("vLLM", "exit status 3")]
