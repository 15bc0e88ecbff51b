"""Routing tokens to experts, as `ringserve.backends.protocol.Router` defines it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ringserve.backends.protocol import Activation, ClampedSwiglu, Router
from ringserve.backends.torch.formats import Linear


@dataclass(frozen=True)
class Expert:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class TorchRouting:
    experts: Tensor  # [tokens, top k]
    weights: Tensor


def gate(x: Tensor, y: Tensor, activation: Activation | ClampedSwiglu) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        x, y = x.clamp(max=activation.limit), y.clamp(-activation.limit, activation.limit)
        return x * torch.sigmoid(activation.alpha * x) * (y + 1)
    if activation == "sigmoid":
        return x.sigmoid() * y
    return (silu(x) if activation == "silu" else gelu(x, approximate="tanh")) * y


def route(x: Tensor, router: Router) -> TorchRouting:
    logits = router.weight(x)
    scores = logits.softmax(dim=1) if router.scoring == "softmax" else logits.sigmoid()
    ranked = scores if router.selection_bias is None else scores + router.selection_bias
    if router.num_groups > 1:
        groups = torch.unflatten(ranked, 1, (router.num_groups, -1))
        group_scores = groups.topk(router.group_experts).values.sum(dim=2)
        losers = _by_rank(group_scores)[:, router.top_groups :]
        ranked = groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
    experts = _by_rank(ranked.flatten(1))[:, : router.top_k]
    weights = scores.gather(1, experts)
    if router.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return TorchRouting(experts, weights * router.expert_scales[experts])


def run_experts(
    x: Tensor, routing: TorchRouting, experts: list[Expert], activation: Activation | ClampedSwiglu
) -> Tensor:
    output = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        tokens, choices = torch.where(routing.experts == number)
        if len(tokens):
            gates, ups = expert.gate_up(x[tokens]).chunk(2, dim=1)
            weights = routing.weights[tokens, choices, None]
            output[tokens] += weights * expert.down(gate(gates, ups, activation))
    return output


def _by_rank(scores: Tensor) -> Tensor:
    """The indices from the highest score down. Unlike `topk`, this breaks ties by index."""
    return scores.argsort(dim=1, descending=True, stable=True)
