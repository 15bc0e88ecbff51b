"""From the names and packings of a checkpoint's tensors to those that the loader asks for."""

import re
from collections.abc import Iterable

from ringserve.models.config import ModelConfig
from ringserve.models.families import Family
from ringserve.models.layer_config import MAX_EXPERTS
from ringserve.models.tensor_files import StoredTensor

# A tensor that holds one part of all a layer's experts, and the name of that part in one expert.
_EXPERT_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(.*)")
_STACKED_PARTS = {
    "": "weight",
    "_bias": "bias",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_input_scale": "input_scale",
    "_activation_scale": "input_scale",
    "_blocks": "weight_packed",  # gpt-oss's MXFP4
    "_scales": "weight_scale",
}
_PROJECTION = re.compile(r"model\.layers\..*_proj(_\w+)?")
# Gated DeltaNet's two gates are small, and latent attention would widen kv_b_proj again.
_KEPT_IN_FLOATS = ("in_proj_a", "in_proj_b", "kv_b_proj")


def canonical_name(name: str, family: Family) -> str:
    name = name.replace("language_model.", "")  # where multimodal checkpoints keep the text model
    for stored, canonical in family.renames.items():
        name = name.replace(stored, canonical)
    return name


def index_tensors(stored: Iterable[StoredTensor], model: ModelConfig) -> dict[str, StoredTensor]:
    """The tensors by canonical name. Stacks of experts are also listed expert by expert."""
    tensors = {canonical_name(tensor.name, model.family): tensor for tensor in stored}
    count = max((layer.moe.num_experts for layer in model.layers if layer.moe), default=0)
    for name, tensor in list(tensors.items()):
        stack = _EXPERT_STACK.fullmatch(name)
        if not stack or stack[3] not in _STACKED_PARTS:
            continue
        if tensor.shape in ((), (1,)):  # one scale for all experts
            each = [tensor] * count
        elif tensor.shape[0] <= MAX_EXPERTS:
            each = tensor.unstack(is_stacked_by_inputs(tensors, name, model.hidden_size))
        else:
            continue
        for number, own in enumerate(each):
            tensors[f"{stack[1]}.{number}.{stack[2]}.{_STACKED_PARTS[stack[3]]}"] = own
    return tensors


def is_projection(module: str) -> bool:
    """Whether it is one of a layer's large matrices, which are worth quantising."""
    return bool(_PROJECTION.fullmatch(module)) and not module.endswith(_KEPT_IN_FLOATS)


def is_expert_stack(name: str) -> bool:
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def is_stacked_by_inputs(tensors: dict[str, StoredTensor], name: str, hidden_size: int) -> bool:
    """Whether this stack's layer stores experts as [inputs, outputs], as gpt-oss and Qwen3-VL do.

    Either of the two matrices may be square, but never both.
    """
    experts = name.rpartition(".")[0]
    gate_up, down = tensors.get(f"{experts}.gate_up_proj"), tensors.get(f"{experts}.down_proj")
    if gate_up is None or down is None:
        return False
    return gate_up.shape[2:] != (hidden_size,) or down.shape[1:2] != (hidden_size,)


def find_in_fused(
    module: str, outputs: int, rows: slice, model: ModelConfig
) -> tuple[str, int, slice] | None:
    """Where some rows of a projection would lie if the checkpoint fused it with its neighbours.

    Returns the fused module, its number of outputs, and the rows there.
    """
    parent, _, part = module.rpartition(".")
    if part in ("gate_proj", "up_proj"):
        fused, total, place = "gate_up_proj", 2 * outputs, int(part == "up_proj")
        if model.family.interleaved_gate_up:
            own = range(place, total, 2)
        else:
            own = range(place * outputs, (place + 1) * outputs)
    elif part in ("q_proj", "k_proj", "v_proj"):
        attention = model.layers[int(parent.split(".")[2])].attention
        queries = attention.num_heads * attention.head_size
        keys = attention.num_kv_heads * attention.head_size
        first = {"q_proj": 0, "k_proj": queries, "v_proj": queries + keys}[part]
        fused, total, own = "qkv_proj", queries + 2 * keys, range(first, first + outputs)
    else:
        return None
    return f"{parent}.{fused}", total, slice(own[rows].start, own[rows].stop, own.step)
