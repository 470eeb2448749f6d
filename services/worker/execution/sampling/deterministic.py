"""Batch-invariant log-softmax and top-k over the vocabulary.

torch picks the order of a row's sum by the number of rows and by the row's address, and breaks ties arbitrarily.
"""

import torch
from torch import Tensor


def summable(probs: Tensor) -> Tensor:
    """Rounds values between 0 and 1, in place, so that float64 holds every sum within a row exactly."""
    unit = 2.0 ** (probs.shape[1].bit_length() - 53)
    return probs.div_(unit).round_().mul_(unit)


def log_softmax(logits: Tensor) -> Tensor:
    below_max = logits - logits.amax(1, keepdim=True)
    return below_max.sub_(summable(below_max.exp()).sum(1, keepdim=True, dtype=torch.float64).log().float())


def topk(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of equal values, the lower id comes first."""
    if not count:
        return logprobs.topk(0)
    # No logprob is positive, so the bits of its magnitude sort as it does, backwards.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    ids = keys.add_(torch.arange(logprobs.shape[1], device=logprobs.device)).topk(count, largest=False).indices
    return logprobs.gather(1, ids), ids
