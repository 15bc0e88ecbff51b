"""Transformers and vLLM at the 8B shape and batch 1, where they are installed."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.common import SINKS, Sizes, release
from benchmarks.gpu.models import model_folder
from ringserve.backends.cuda.gpu import Device, Gpu

_VLLM_SECONDS = 150  # most of it is its start-up


def main(device: Device, sizes: Sizes) -> None:
    settings, context = sizes.shapes["8B"], SINKS + sizes.window
    if find_spec("transformers"):
        seconds = _transformers(device, settings, context, sizes.steps)
        print(f"Transformers, 8B in bfloat16: {seconds * 1e3:.2f} ms a token")
        release(device)
    found = _vllm_in_a_process(settings, context, sizes.steps) if find_spec("vllm") else "absent"
    print(f"vLLM, 8B in FP8: {found}")


@torch.no_grad()
def _transformers(device: Device, settings: dict, context: int, steps: int) -> float:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device.torch_device:
        config = AutoConfig.for_model(**settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.arange(context)[None] % config.vocab_size
    times = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        device.record_event()()
        times.append(time.perf_counter())
        return scores

    count = steps + 3  # the prompt and two steps that warm up
    limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[note_time], **limits)
    return (times[-1] - times[2]) / steps


def _vllm_in_a_process(settings: dict, context: int, steps: int) -> str:
    with model_folder(settings) as folder:
        command = [sys.executable, "-m", "benchmarks.gpu.peers", folder, str(context), str(steps)]
        # `timeout` ends the whole process group, and so vLLM's engine process too.
        done = subprocess.run(["timeout", str(_VLLM_SECONDS), *command], capture_output=True)
        result = Path(folder, "seconds")
        if not result.exists():
            return f"exit status {done.returncode}"
        return f"{float(result.read_text()) * 1e3:.2f} ms a token"


def _vllm(folder: str, context: int, steps: int) -> float:
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        **{"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False},
        **{"dtype": "bfloat16", "quantization": "fp8", "max_num_seqs": 8},
        gpu_memory_utilization=0.8,
    )

    def seconds_for(tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        llm.generate({"prompt_token_ids": list(range(context))}, params, use_tqdm=False)
        return time.perf_counter() - began

    seconds_for(2)
    return (seconds_for(1 + 4 * steps) - seconds_for(1)) / (4 * steps)


if __name__ == "__main__" and len(sys.argv) == 1:
    main(Gpu(0), Sizes())
elif __name__ == "__main__":
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    Path(sys.argv[1], "seconds").write_text(str(_vllm(sys.argv[1], *map(int, sys.argv[2:]))))
