"""All-to-all for expert parallelism: dispatches tokens to their experts' ranks, and combines the results."""

from collections.abc import Callable

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE
from trunkline.worker.parallel.group import CommGroup

RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # Takes x, ids, weights and the output.


def dispatch_and_combine(
    group: CommGroup, experts: int, run: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, capacity: int | None
) -> Tensor:
    """With a capacity, every peer gets all tokens, padded to that many, so that a CUDA graph can capture the call."""
    # NCCL has no 16-bit integers, and float32 holds every id.
    routes = torch.cat([ids.float(), weights], dim=1)
    if capacity is None:
        owners = ids.long().div(experts // group.size, rounding_mode="floor")
        wanted = (owners == torch.arange(group.size, device=x.device)[:, None, None]).any(2)
        sent = wanted.sum(1)
        received = group.all_to_all(sent, [1] * group.size, [1] * group.size)
        targets, tokens = wanted.nonzero().unbind(1)
        counts = sent.tolist(), received.tolist()
        outgoing = x[tokens], routes[tokens]
    else:
        counts = [capacity] * group.size, [capacity] * group.size
        outgoing = _broadcast_padded(x, group.size, capacity, 0), _broadcast_padded(routes, group.size, capacity, -1)
    arrived, routes = (group.all_to_all(rows, *counts) for rows in outgoing)
    results = torch.empty_like(arrived)
    if len(arrived):
        arrived_ids, arrived_weights = routes.chunk(2, dim=1)
        run(arrived, arrived_ids.to(EXPERT_ID_DTYPE).contiguous(), arrived_weights.contiguous(), results)
    returned = group.all_to_all(results, *reversed(counts))
    if capacity is not None:
        return returned.unflatten(0, (group.size, capacity))[:, : len(x)].sum(0)
    by_rank = x.new_zeros(group.size, *x.shape)
    by_rank[targets, tokens] = returned
    return by_rank.sum(0)


def _broadcast_padded(rows: Tensor, ranks: int, capacity: int, padding: int) -> Tensor:
    copies = rows.new_full((ranks, capacity, rows.shape[1]), padding)
    copies[:, : len(rows)] = rows
    return copies.flatten(0, 1)
