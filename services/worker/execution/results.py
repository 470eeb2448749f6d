"""A step's outputs, on their way to the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.execution.scoring import PendingScores, scores_by_slot
from trunkline.worker.state import ROUTED_EXPERTS, PagedState
from trunkline.worker.step import StepResult


@dataclass
class PendingStep:
    tokens: Tensor
    sample_scores: list[PendingScores]
    chunk_scores: list[PendingScores]
    routes: Tensor | None  # [layers, tokens, top_k]
    routes_entry: PagedState | None  # Set if the scheduler keeps routes.
    counted_layers: list[int]  # The layers whose distinct experts are reported.
    indexer_topk: Tensor | None
    lost_peer: Tensor | None
    ended: torch.cuda.Event | None

    def is_done(self) -> bool:
        return self.ended is None or self.ended.query()

    def result(self) -> StepResult:
        if self.ended is not None:
            self.ended.synchronize()
        if self.lost_peer is not None and self.lost_peer.item():
            raise RuntimeError("A rank did not come to an all-reduce in time")
        result = StepResult(self.tokens.tolist(), scores_by_slot(self.sample_scores), scores_by_slot(self.chunk_scores))
        if self.indexer_topk is not None:
            result.indexer_topk = self.indexer_topk.numpy()
        if self.routes is not None:
            routes = self.routes.numpy()
            if self.routes_entry:
                result.captured[ROUTED_EXPERTS] = routes.transpose(1, 0, 2).astype(self.routes_entry.dtype, order="C")
            if self.counted_layers:
                result.distinct_experts = _mean_distinct(routes[self.counted_layers])
        return result


def _mean_distinct(routes: np.ndarray) -> float:
    by_layer = routes.reshape(len(routes), -1)
    keys = by_layer + np.arange(len(routes))[:, None] * (int(by_layer.max()) + 1)
    return int(np.count_nonzero(np.bincount(keys.ravel()))) / len(routes)
