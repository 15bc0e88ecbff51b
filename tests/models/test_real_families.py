"""Real weights against Transformers' float32, measured by how far its own bfloat16 is."""

import gc

import numpy as np
import pytest
import torch

from ringserve.models.checkpoint import resolve_model
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import shared_file
from tests.support.naive import load_reference
from tests.support.oracle import ring_logprobs
from tests.support.scoring import score, small_llm

TOKENS, SINKS, WINDOW = 384, 4, 124
INSIDE, PAST = slice(SINKS + WINDOW), slice(SINKS + WINDOW, None)


class WideMatmuls(torch.overrides.TorchFunctionMode):
    """A bfloat16 matmul sums in float32 and rounds once. This does the same, and is many times
    faster on a CPU without bfloat16 instructions."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return function(*args, **kwargs or {})
        return function(*(each if each is None else each.float() for each in args)).bfloat16()


def widen_while_running(model):
    """Compute in float32 while holding bfloat16, which is exact and takes half the memory."""

    def widen(module, _):
        module.stored = [(each, each.data) for each in module.parameters(recurse=False)]
        for parameter, data in module.stored:
            parameter.data = data.float()

    def restore(module, *_):
        for parameter, data in module.stored:
            parameter.data = data

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_as_close_to_float32_as_transformers_own_bfloat16(name):
    text = shared_file("jack-sheppard.txt").read_text()[20_000:24_000]
    folder = resolve_model(name)
    tokens = list(Tokenizer.load(folder).encode(text))[:TOKENS]
    model = load_reference(folder, torch.bfloat16)
    with WideMatmuls():
        runs = {"Transformers": ring_logprobs(model, tokens, SINKS, WINDOW)}
    exact = np.array(ring_logprobs(widen_while_running(model), tokens, SINKS, WINDOW))
    del model
    gc.collect()
    for quantization in (None, "int8"):
        flags = {"quantization": quantization, "threads": None, "kv_cache_memory_bytes": 256 << 20}
        with small_llm(folder, **flags) as llm:
            runs[quantization or "bfloat16"] = score(llm, tokens, window=WINDOW)
        del llm
        gc.collect()

    for part in (INSIDE, PAST):
        errors = {kind: np.abs(run - exact)[part].mean() for kind, run in runs.items()}
        print(name, part, {kind: f"{error:.4f}" for kind, error in errors.items()})
        assert errors["bfloat16"] <= errors["Transformers"]
        assert errors["int8"] <= 3 * errors["Transformers"]
