"""The interface of an all-to-all, and the baseline on NCCL or Gloo, against which the others are checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, NO_EXPERT
from trunkline.worker.parallel.group import CommGroup

RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # Takes x, ids, weights and the output.
# Runs the experts on the tokens that have arrived, and writes the sum for each token that this rank dispatched.
Combine = Callable[[RunExperts, Tensor], None]


class Routing(NamedTuple):
    """What the all-to-all must know of an MoE layer."""

    experts: int  # Each rank holds an equal range of them.
    top_k: int
    fp8_block: int = 0  # If the experts round their inputs to FP8: the values for each scale.
    latent_dim: int = 0  # The width of the experts' inputs and outputs, if it is not the model's.
    may_repeat: bool = False  # A token may name an expert twice, as the hash table of a pruned checkpoint can.


@dataclass
class AllToAll:
    group: CommGroup
    dim: int
    dtype: torch.dtype
    device: torch.device
    max_capacity: int
    graph_capacity: int  # Up to this capacity a call may be captured in a CUDA graph, so it must not wait for the GPU.
    failure: Tensor | None = field(default=None, kw_only=True)  # On the device. It stays set once a peer has timed out.

    def dispatch(self, routing: Routing, x: Tensor, ids: Tensor, weights: Tensor, capacity: int) -> Combine:
        """Sends at most `capacity` tokens, which is the same on every rank. Call the result before the next dispatch.

        The libraries need their sizes on the host. So where a graph may capture it, every rank gets all tokens.
        """
        group, is_padded = self.group, capacity <= self.graph_capacity
        routes = torch.cat([ids.float(), weights], dim=1)  # NCCL has no 16-bit integers, and float32 holds every id.
        if is_padded:
            counts = [capacity] * group.size, [capacity] * group.size
            outgoing = [padded(*each, capacity).repeat(group.size, 1) for each in ((x, 0), (routes, NO_EXPERT))]
        else:
            owners = ids.long().div(routing.experts // group.size, rounding_mode="floor")
            wanted = (owners == torch.arange(group.size, device=x.device)[:, None, None]).any(2)
            sent = wanted.sum(1)
            received = group.all_to_all(sent, [1] * group.size, [1] * group.size)
            targets, tokens = wanted.nonzero().unbind(1)
            counts = sent.tolist(), received.tolist()
            outgoing = [x[tokens], routes[tokens]]
        arrived, routes = (group.all_to_all(rows, *counts) for rows in outgoing)

        def combine(run: RunExperts, out: Tensor) -> None:
            results = torch.empty_like(arrived)
            if len(arrived):
                arrived_ids, arrived_weights = routes.chunk(2, dim=1)
                run(arrived, arrived_ids.to(EXPERT_ID_DTYPE).contiguous(), arrived_weights.contiguous(), results)
            returned = group.all_to_all(results, *reversed(counts))
            if is_padded:
                by_rank = returned.unflatten(0, (group.size, capacity))[:, : len(x)]
            else:
                by_rank = x.new_zeros(group.size, *x.shape)
                by_rank[targets, tokens] = returned
            group.add_ranks(by_rank, out)

        return combine


def padded(rows: Tensor, padding: int, count: int) -> Tensor:
    return rows if len(rows) == count else torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)), value=padding)
