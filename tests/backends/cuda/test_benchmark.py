"""The stages of `make test-gpu`, at a tiny size."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu import __main__ as stages
from benchmarks.gpu import attention, decode, peers, serve, sweep
from benchmarks.gpu.common import Sizes
from ringserve.backends.cuda import choices
from ringserve.backends.cuda.choices import Tuning
from tests.backends.cuda.subjects import open_device
from tests.backends.cuda.tiny import SETTINGS

TINY = SETTINGS | {"num_hidden_layers": 1, "vocab_size": 300}
SIZES = Sizes(
    **{"shapes": {"8B": TINY, "1B": TINY}, "dtype": "float16", "window": 24, "batch": 2},
    **{"max_sequences": 3, "max_tokens": 8, "utilization": 0.04, "steps": 2},
    **{"layers": 1, "passes": 1, "copy_bytes": 1 << 20},
)
# What `make gpu-packages` brings, and the extension, which the GPU's host need not build.
ABSENT = ["fastapi", "llguidance", "msgspec", "pydantic", "uvicorn", "websockets"]
ABSENT += ["ringserve.backends.cpu._native"]


def test_only_the_server_needs_the_packages_that_are_brought_along():
    options = ["--collect-only", "-qq", "-p", "xdist.plugin", "-n0"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); "
        "from benchmarks.gpu import attention, decode, peers, sweep; import pytest; "
        f"sys.exit(pytest.main({stages.STAGES['operators'][3:]} + {options}))"
    )
    environment = os.environ | {"RINGSERVE_TEST_GPU": "1", "TRITON_INTERPRET": "0"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=stages.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_cuda_attention.py::TestAttentionCases::test_attention" in done.stdout


def test_a_stage_that_fails_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    scripts = {
        "hangs": "print('a figure'); import time; time.sleep(99)",
        "fails": "raise SystemExit(3)",
        "works": "print('the last')",
    }
    commands = {name: [sys.executable, "-S", "-c", script] for name, script in scripts.items()}
    monkeypatch.setattr(stages, "STAGES", commands)
    monkeypatch.setattr(stages, "STAGE_SECONDS", 3)
    monkeypatch.setattr(sys, "argv", ["gpu", "--results", str(tmp_path)])
    assert stages.main() == 1
    results = (tmp_path / "results.txt").read_text()
    for words in ("a figure", "hangs: STOPPED", "fails: FAILED with status 3", "works: ok"):
        assert words in results


def test_the_sweep_keeps_the_fastest_candidate_that_is_right(tmp_path, monkeypatch):
    def ask(chosen):
        chosen.tuning.choose("another's", size=(1, 2))
        return chosen.tuning.choose("tile", keys=(64, 32, 128, 256), stages=(3, 2))

    def seconds(chosen):  # 256 keys do not compile, and two stages gain too little
        return {64: 3, 32: 1, 128: 2}[ask(chosen)["keys"]] + ask(chosen)["stages"] / 1000

    workload = sweep.Workload(("tile",), {}, seconds, lambda chosen: ask(chosen)["keys"] != 32)
    monkeypatch.setattr(sweep, "workloads", lambda *_: [workload])
    monkeypatch.setattr(choices, "TUNING_FILE", table := tmp_path / "tuning.json")
    table.write_text('{"A100": {"tile": {"keys": 32, "stages": 9}}}')
    device = open_device()
    sweep.main(device, SIZES, [table])
    assert json.loads(table.read_text())[device.gpu.name] == {"tile": {"keys": 128, "stages": 3}}
    for name, keys in ((device.gpu.name, 128), ("A100", 32), ("L40S", 64)):
        assert ask(choices.KernelChoices(tuning=Tuning.read(name))) == {"keys": keys, "stages": 3}


@pytest.mark.slow
@pytest.mark.parametrize("stage, count", [("headline", 5), ("fast_paths", 8), ("shapes", 10)])
def test_the_decoding_stages(capsys, stage, count):
    getattr(decode, stage)(open_device(), SIZES)
    lines = capsys.readouterr().out.splitlines()
    rows = [line[44:].split() for line in lines if line[:3] in ("8B ", "1B ")]
    assert len(rows) == count and all(row[1] == "24" and float(row[2]) > 0 for row in rows)


@pytest.mark.slow
def test_the_servers_stage(capsys):
    serve.main(SIZES, count=4)
    output = capsys.readouterr().out
    assert output.count("ms a token at the client") == 3 and "fp8 weights" in output
    assert "3 requests of 3 + 2 tokens" in output


@pytest.fixture
def one_timed_step(monkeypatch):
    for module in (sweep, sys.modules["ringserve.backends.cuda.timing"]):
        monkeypatch.setattr(module, "step_seconds", lambda backend, batch: backend.run(batch) and 1)
    return replace(SIZES, shapes={"8B": TINY | {"hidden_size": 128}}, max_tokens=132)


@pytest.mark.slow
def test_the_attention_stage(capsys, one_timed_step):
    attention.main(open_device(), one_timed_step)
    output = capsys.readouterr().out
    assert "FAILED" not in output
    assert [output.count(twin) for twin in ("CUDA C++", "flash attention", "Triton  ")] == [4, 4, 8]


@pytest.mark.slow
def test_every_candidate_of_the_sweep_runs(capsys, one_timed_step):
    device, winners = open_device(), {}
    matmuls = list(sweep.matmul_workloads(device, one_timed_step, 64, 128))
    for workload in [*matmuls, *sweep.attention_workloads(device, one_timed_step, "fp8")]:
        assert list(sweep.tune(workload, winners))
    assert len(winners) == 12 and "raised" not in capsys.readouterr().out
    assert matmuls[-1].seconds(library := choices.KernelChoices(scaled_mm=True))
    assert matmuls[-1].is_right(library)


@pytest.mark.slow
def test_a_peer_that_fails_costs_only_its_own_row(tmp_path, monkeypatch, capsys):
    (tmp_path / "vllm.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{stages.ROOT}")
    peers.main(open_device(), SIZES)
    transformers, vllm = capsys.readouterr().out.splitlines()
    assert transformers.endswith("ms a token") and vllm.endswith("exit status 3")
