"""Tiny 4-bit checkpoints, written by other code than ringserve's.

An encoder takes a module's name and weight. It returns the module's tensors and the weight that
they stand for, or None to leave the module alone.
"""

import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.models.loading import edit


def write(source, root, encode, config):
    """Return the quantised folder, and one with the same weights in floats."""
    tensors = load_file(source / "model.safetensors")
    stored, widened = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and "embed" not in name and (encoded := encode(module, weight)):
            del stored[name]
            stored |= {f"{module}.{part}": tensor for part, tensor in encoded[0].items()}
            widened[name] = encoded[1].float()
    return save_both(source, root, stored, widened, config)


def save_both(source, root, stored, widened, config):
    folders = root / "quantised", root / "widened"
    for folder, tensors in zip(folders, (stored, widened), strict=True):
        shutil.copytree(source, folder)
        copies = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
        save_file(copies, folder / "model.safetensors")
    edit(folders[0] / "config.json", quantization_config=config)
    return folders


def only(encode, *endings):
    return lambda module, weight: encode(module, weight) if module.endswith(endings) else None


def compressed_tensors(preset, stored_as, **changes):
    """The library's own quantiser, packer and unpacker, and its description of the scheme."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(stored_as)

    def encode(_, weight):
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), args, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}
    return encode, config | {"ignore": ["lm_head"]}


def round_groups(weight, size, shuffled=False):
    """Codes, zero points from 1 up, float16 scales, each input's group, and the weight they give.

    Matrices with as many inputs get the same order, as those that share their input do.
    """
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (size if size > 0 else inputs)
    if shuffled:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(x, 1) for x in parts], 1) for f in (torch.amin, torch.amax))
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(1, 15)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def words(codes, places=range(8)):
    """Eight codes of a row to an int32. `places` says which of them each nibble holds."""
    eights = codes.long().unflatten(1, (-1, 8))[..., list(places)]
    return (eights << torch.arange(0, 32, 4)).sum(2).int()


def gptq(group_size, desc_act=False, checkpoint_format="gptq"):
    def encode(_, weight):
        codes, zeros, scales, groups, rounded = round_groups(weight, group_size, desc_act)
        stored = {"qweight": words(codes).T, "scales": scales.T.half(), "g_idx": groups}
        return stored | {"qzeros": words(zeros.T - int(checkpoint_format == "gptq"))}, rounded

    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": desc_act}
    return encode, config | {"sym": False, "checkpoint_format": checkpoint_format}


def awq(group_size):
    def encode(_, weight):
        codes, zeros, scales, _, rounded = round_groups(weight, group_size)
        qweight, qzeros = (words(each.T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, rounded

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return encode, config | {"zero_point": True}


def modelopt_nvfp4():
    """It differs from compressed-tensors' NVFP4 in names, and in the inverse of one scale."""
    compress, _ = compressed_tensors("NVFP4A16", "nvfp4-pack-quantized")

    def encode(module, weight):
        stored, rounded = compress(module, weight)
        return {
            "weight": stored["weight_packed"],
            "weight_scale": stored["weight_scale"],
            "weight_scale_2": 1 / stored["weight_global_scale"][0],
            "input_scale": torch.tensor(0.01),
        }, rounded

    return encode, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
