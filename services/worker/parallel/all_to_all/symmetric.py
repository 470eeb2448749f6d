"""The all-to-all within a node: our own kernels, over symmetric memory."""

import importlib
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.parallel.all_to_all.base import AllToAll, Combine, Routing, RunExperts
from trunkline.worker.parallel.symmetric import on_all_ranks, peer_buffers

_WHAT = "our all-to-all"


@dataclass
class SymmetricAllToAll(AllToAll):
    kernels: Any  # TokenExchange, which is imported only on a GPU.

    def dispatch(self, routing: Routing, x: Tensor, ids: Tensor, weights: Tensor, capacity: int) -> Combine:
        local_experts = routing.experts // self.group.size
        self.kernels.send(x, ids, weights, capacity, local_experts, routing.fp8_block)

        def combine(run: RunExperts, out: Tensor) -> None:
            run(*self.kernels.receive(capacity, routing.top_k, routing.fp8_block))
            self.kernels.combine(ids, capacity, local_experts, out)

        return combine


def symmetric_all_to_all(baseline: AllToAll, routings: list[Routing], timeout_seconds: float) -> AllToAll | None:
    group, device = baseline.group, baseline.device
    path = "trunkline.worker.kernels.fast.all_to_all"
    module = on_all_ranks(_WHAT, lambda: importlib.import_module(path), logging.WARNING)
    if not module or group.size > module.MAX_RANKS:
        return None
    top_k = max(routing.top_k for routing in routings)
    block = min((routing.fp8_block for routing in routings if routing.fp8_block), default=baseline.dim)
    shape = module.MailboxShape(group.size * baseline.max_capacity, baseline.dim, baseline.dtype, top_k, block)
    signals = peer_buffers(group, (module.SIGNAL_WORDS,), torch.int64, device)
    if not (memory := signals and peer_buffers(group, (shape.bytes,), torch.uint8, device)):
        return None
    kernels = module.TokenExchange(shape, group.rank, memory, signals, timeout_seconds)
    return SymmetricAllToAll(**vars(baseline) | {"failure": kernels.failure}, kernels=kernels)
