"""`ringserve quantize`."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringserve.errors import StartupError
from ringserve.models.convert import write_quantized
from tests.models.families import save_multimodal
from tests.models.fp8_checkpoints import dequantised, typical_error
from tests.models.loading import load, scores
from tests.support.checkpoints import tiny_checkpoint

QUANTIZE = (sys.executable, "-m", "ringserve", "quantize")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("sharded"), "qwen2", shard_size="100KB")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_command_writes_what_quantising_at_load_gives(sharded, tmp_path):
    out = tmp_path / "new folder" / "fp8"
    done = subprocess.run([*QUANTIZE, sharded, out], capture_output=True, text=True, umask=0o022)
    assert (done.returncode, done.stderr) == (0, "")
    assert names(out.parent) == ["fp8"]
    assert names(out) == names(sharded)
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o644}
    assert scores(load(out)) == scores(load(sharded, quantization="fp8")) != scores(load(sharded))
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {
        name: path.name for path in out.glob("*.safetensors") for name in load_file(path)
    }


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gemma3"])
def test_transformers_loads_it(family, sharded, tmp_path):
    source, out = tmp_path / "source", tmp_path / "fp8"
    if family == "qwen2":
        source = sharded
    elif family == "gemma3":
        save_multimodal(source, family)
    else:
        tiny_checkpoint(source, family)
    write_quantized(source, out)
    before, after = dequantised(source), dequantised(out)
    for name, weight in before.items():
        quantised = "_proj." in name and weight.ndim == 2 and "vision" not in name
        error = np.linalg.norm(after[name] - weight) / (np.linalg.norm(weight) + 1e-9)
        assert 0.01 < error < 0.04 if quantised else error == 0, name
    assert typical_error(out) < 1e-4


def test_nothing_is_overwritten(tiny_model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for out in (tmp_path, tmp_path / "notes", tiny_model):
        with pytest.raises(StartupError, match="exists already"):
            write_quantized(tiny_model, out)
    with pytest.raises(StartupError, match="Cannot write"):
        write_quantized(tiny_model, tmp_path / "notes" / "fp8")
    assert (tmp_path / "notes").read_text() == "mine"
    (tmp_path / "empty").mkdir()
    write_quantized(tiny_model, tmp_path / "empty")
    with pytest.raises(StartupError, match="quantised already"):
        write_quantized(tmp_path / "empty", tmp_path / "twice")
    assert names(tmp_path) == ["empty", "notes"]


def test_a_bad_last_shard_leaves_nothing(sharded, tmp_path):
    source = shutil.copytree(sharded, tmp_path / "source")
    name = "model.layers.1.self_attn.v_proj.weight"
    index = json.loads((source / "model.safetensors.index.json").read_text())
    shard = source / index["weight_map"][name]
    save_file(load_file(sharded / shard.name) | {name: torch.full((32, 64), torch.nan)}, shard)
    with pytest.raises(StartupError, match=f"{name} .* not finite"):
        write_quantized(source, tmp_path / "fp8")
    assert names(tmp_path) == ["source"]


def test_a_write_that_fails_leaves_nothing(tiny_model, tmp_path):
    limited = ["sh", "-c", 'ulimit -f 50 && exec "$@"', "sh", *QUANTIZE]
    done = subprocess.run([*limited, tiny_model, tmp_path / "fp8"], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, names(tmp_path)) == (1, [])
    assert "Cannot write" in line


# The command, pausing after its first shard.
PAUSED = """
import sys
from ringserve.cli.main import main
from ringserve.models import convert
save = convert.save_file
convert.save_file = lambda *a, **k: (save(*a, **k), print(flush=True), sys.stdin.read())
sys.exit(main(["quantize", *sys.argv[1:]]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_signal_leaves_no_half_written_model(sharded, tmp_path, number):
    command = [sys.executable, "-c", PAUSED, sharded, tmp_path / "fp8"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        with pytest.raises(StartupError, match="Another process"):
            write_quantized(sharded, tmp_path / "fp8")
        process.send_signal(number)
        process.wait()
    assert names(tmp_path) == ([".fp8.partial"] if number == signal.SIGKILL else [])
    assert not list(tmp_path.glob("*/config.json"))
    write_quantized(sharded, tmp_path / "fp8")
    assert names(tmp_path) == ["fp8"]
    assert names(tmp_path / "fp8") == names(sharded)
