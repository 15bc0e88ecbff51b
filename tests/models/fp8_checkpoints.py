"""Tiny FP8 checkpoints, written by other code than ringserve's."""

import json
import shutil

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d

from tests.support.naive import load_reference
from tests.support.scoring import score, small_llm

# Two or three blocks of 128 each way, but keys and values fill only half of one.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1}
FP8 = {"num_bits": 8, "type": "float"}


def _largest(weight, block):
    """The largest magnitude in each block."""
    return max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def compress(source, target, groups, **config):
    """Quantise with the compressed-tensors library, which also writes the files."""
    model = load_reference(source)
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, **{"ignore": ["lm_head"]} | config)
    )
    for module in model.modules():
        args = getattr(getattr(module, "quantization_scheme", None), "weights", None)
        if args is not None:
            shape = module.weight.shape
            block = {"tensor": shape, "channel": (1, shape[1])}.get(args.strategy)
            largest = _largest(module.weight.data, block or args.block_structure)
            scale, _ = calculate_qparams(-largest, largest, args)
            module.weight_scale.data = scale.reshape(module.weight_scale.shape)
        for name, scale in (("input_scale", 0.021), ("k_scale", 0.013), ("v_scale", 0.047)):
            if hasattr(module, name):
                getattr(module, name).data.fill_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, target)
    model.save_pretrained(target)
    compressor.update_config(target)
    return target


def dequantised(folder):
    """The weights of a compressed-tensors checkpoint, as Transformers and the library see them."""
    model = load_reference(folder)
    with torch.no_grad():
        model(torch.tensor([[5]]))  # the first pass decompresses
    return {name: weight.numpy() for name, weight in model.state_dict().items()}


def typical_error(folder):
    """The torch backend against Transformers, which rounds activations as the checkpoint says.

    A number on the edge between two codes may fall either way, and that changes every later
    token; hence the median, over short prompts.
    """
    prompts = torch.randint(384, (16, 4), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logprobs = load_reference(folder)(prompts).logits[:, :-1].log_softmax(dim=-1)
    with small_llm(folder, backend="torch") as llm:
        ours = torch.tensor([score(llm, prompt) for prompt in prompts.tolist()])
    return (ours - logprobs.gather(2, prompts[:, 1:, None])[..., 0]).abs().median()


def write_fp8_method(
    source, target, *, scale_name, ignored=(), block=None, scale_shape=None, **config
):
    """Write `quant_method: fp8`, and return the weights that it stands for.

    Other methods' files differ only in `block`, the weights under one scale, and `scale_shape`.
    """
    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors")
    weights = {name: weight.numpy() for name, weight in tensors.items()}
    block = block or config.get("weight_block_size")
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        if not module.endswith("_proj") or module in ignored:
            continue
        height, width = block or weight.shape
        scale = _largest(weight, (height, width)) / 448
        if config.get("scale_fmt") == "ue8m0":
            scale = scale.log2().ceil().exp2()
        spread = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        weights[name] = (tensors[name].float() * spread).numpy()
        if config.get("scale_fmt") == "ue8m0":
            scale = scale.to(torch.float8_e8m0fnu)
        if scale_shape:
            scale = scale.reshape(scale_shape(*scale.shape))
        tensors[f"{module}.{scale_name}"] = scale if block else scale.reshape(())
        if config.get("activation_scheme") == "static":
            tensors[f"{module}.input_scale"] = torch.tensor(0.03 if "k_proj" in name else 0.02)
    save_file(tensors, target / "model.safetensors")
    settings = json.loads((source / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "ignored_layers": ignored} | config
    (target / "config.json").write_text(json.dumps(settings))
    return weights
