"""From one row of logits to the answer to a logits request."""

import torch
from torch import Tensor

from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken


def answer(logits: Tensor, request: LogitsRequest) -> ScoredToken:
    if not logits.isfinite().all():
        return ScoredToken(-1)
    token = request.target if request.sampling is None else _choose(logits, request.sampling)
    if token < 0 or request.logprobs is None:
        return ScoredToken(token)
    logprobs = logits.log_softmax(dim=0)
    return ScoredToken(
        token,
        logprob=float(logprobs[token]),
        rank=1 + int((logits > logits[token]).sum()),
        top=[(i, float(logprobs[i])) for i in _likeliest(logits, request.logprobs)],
    )


def _likeliest(logits: Tensor, count: int) -> list[int]:
    """The ids of the largest logits; among equals, the lowest id comes first."""
    if count == 0:
        return []
    ids = (logits >= _kth_largest(logits, count)).nonzero()[:, 0]
    return ids[logits[ids].argsort(descending=True, stable=True)][:count].tolist()


def _kth_largest(values: Tensor, k: int) -> Tensor:
    return values.topk(min(k, len(values))).values[-1]


def _choose(logits: Tensor, sampling: SamplingMetadata) -> int:
    logits = _adjust(logits.clone(), sampling)
    if logits.max() == -torch.inf:
        return -1
    if sampling.temperature == 0:
        return int(logits.argmax())

    weights = ((logits.double() - logits.max()) / sampling.temperature).exp()  # the largest is 1
    weights[weights < sampling.min_p] = 0
    if sampling.top_k > 0:
        weights[logits < _kth_largest(logits, sampling.top_k)] = 0
    if sampling.top_p < 1:
        # The fewest likeliest tokens that reach top_p, and any that tie with the last of them.
        descending = weights.sort(descending=True).values
        reached = descending.cumsum(dim=0)
        weights[weights < descending[(reached < sampling.top_p * reached[-1]).sum()]] = 0
    cumulative = weights.cumsum(dim=0)
    return int((cumulative <= sampling.uniform * cumulative[-1]).sum())


def _adjust(logits: Tensor, sampling: SamplingMetadata) -> Tensor:
    """Apply the mask, the biases and the penalties, in place."""
    if sampling.allowed is not None:
        ids = torch.arange(len(logits))
        words = torch.tensor(sampling.allowed, dtype=torch.int64)
        logits[(words[ids // 32] >> ids % 32) & 1 == 0] = -torch.inf
    if sampling.bias_ids:
        logits.index_add_(0, torch.tensor(sampling.bias_ids), torch.tensor(sampling.bias_values))
    if sampling.seen_ids:
        ids, counts = torch.tensor(sampling.seen_ids), torch.tensor(sampling.seen_counts)
        seen, penalty = logits[ids], sampling.repetition_penalty
        seen = torch.where(seen > 0, seen / penalty, seen * penalty)
        logits[ids] = (
            seen - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        )
    # A tiny repetition penalty can overflow a logit, which must stay a number to be compared.
    return logits.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
