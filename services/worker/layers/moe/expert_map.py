"""With expert rebalancing, a layer's weights lie in slots (physical experts), and an expert may have several."""

import numpy as np
import torch
from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.packing import Packing
from trunkline.worker.kernels.host_copy import staged
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, MapExperts
from trunkline.worker.layers.builder import Builder
from trunkline.worker.parallel.communicator import Placement
from trunkline.worker.quantization.base import Matrix


class ExpertMap:
    def __init__(self, builder: Builder, spec: MoeSpec, local_slots: int, packing: Packing[Matrix]) -> None:
        self.local_slots, self._packing = local_slots, packing
        experts, communicator, device = spec.experts, builder.communicator, builder.weights.device
        local = builder.sharding.experts(experts).size
        groups = experts // local
        tokens = builder.limits.expert_tokens
        self._map = builder.op(MapExperts, experts=experts, top_k=spec.top_k, max_copies=groups, max_tokens=tokens)
        # Ranks that route the same tokens must choose the same copies. Others should not all start at the first.
        self._offset = communicator.rank_info.attention_group if communicator.expert_placement is Placement.OWN else 0
        self.counts = torch.zeros(experts, dtype=torch.int64, device=device)  # Tokens, by expert.
        self._table = torch.ones(experts, 1 + groups, dtype=EXPERT_ID_DTYPE, device=device)
        ids = torch.arange(experts)
        self._table[:, 1] = ids // local * local_slots + ids % local

    def __call__(self, ids: Tensor) -> Tensor:
        return self._map(ids, self._table, self._offset, self.counts)

    def weights(self) -> list[Tensor]:
        """The loaded tensors that hold this rank's slots."""
        return [tensor for matrix in self._packing.packed for tensor in matrix if tensor is not None]

    def place(self, placement: np.ndarray) -> None:
        """Takes the expert in each slot of all ranks. It is negative in an unused one."""
        table = self._map.table(placement)
        self._table.copy_(staged(table, EXPERT_ID_DTYPE, self._table.device), non_blocking=True)
