"""A step's outputs, while they are copied to the host."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.execution.sampling.logprobs import PendingScores, scores_by_slot
from trunkline.worker.state import ROUTED_EXPERTS, PagedState
from trunkline.worker.step import DraftOutcome, StepResult


@dataclass
class PendingStep:
    tokens: Tensor
    sample_scores: list[PendingScores]
    chunk_scores: list[PendingScores]
    routes: Tensor | None  # [tokens, layers, top_k]
    routes_entry: PagedState | None  # Set if the scheduler keeps routes.
    counted_layers: list[int]  # The layers whose distinct experts are reported.
    indexer_topk: Tensor | None
    lost_peer: Tensor | None
    ended: torch.cuda.Event | None
    # For a speculative step: [2, rounds, sequences], whether a row ran and whether it was accepted.
    draft_outcomes: Tensor | None = None
    indexed_decodes: list[int] = field(default_factory=list)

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
        ran, accepted = (slice(None), slice(None)) if self.draft_outcomes is None else self._drop_rejected(result)
        if self.routes is not None:
            routes = self.routes.numpy()
            if entry := self.routes_entry:
                result.captured[ROUTED_EXPERTS] = routes[accepted].astype(entry.dtype)
            if self.counted_layers:
                result.distinct_experts = _mean_distinct(routes[ran].transpose(1, 0, 2)[self.counted_layers])
        return result

    def _drop_rejected(self, result: StepResult) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows that ran and those that were accepted, by sequence."""
        assert self.draft_outcomes is not None
        ran, is_accepted = self.draft_outcomes.numpy().transpose(0, 2, 1)
        rows = np.arange(ran.size).reshape(ran.T.shape).T
        result.tokens = [result.tokens[row] for row in rows[is_accepted]]
        counts = zip(ran.sum(1).tolist(), is_accepted.sum(1).tolist(), strict=True)
        result.drafts = [DraftOutcome(tried - 1, kept - 1) for tried, kept in counts if tried]
        if result.indexer_topk is not None:
            result.indexer_topk = result.indexer_topk[is_accepted[self.indexed_decodes].ravel()]
        return rows[ran], rows[is_accepted]


def _mean_distinct(routes: np.ndarray) -> float:
    by_layer = routes.reshape(len(routes), -1)
    keys = by_layer + np.arange(len(routes))[:, None] * (int(by_layer.max()) + 1)
    return int(np.count_nonzero(np.bincount(keys.ravel()))) / len(routes)
