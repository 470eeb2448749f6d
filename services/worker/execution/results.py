"""A step's outputs, while they are copied to the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trunkline.common.captures import CaptureSpec
from trunkline.worker.execution.sampling.logprobs import PendingLogprobs, by_slot
from trunkline.worker.step import DraftOutcome, Rebalanced, StepResult


@dataclass
class PendingStep:
    tokens: Tensor
    sample_logprobs: list[PendingLogprobs]
    prompt_logprobs: list[PendingLogprobs]
    routes: Tensor | None  # [tokens, layers, top_k]
    routes_spec: CaptureSpec | None  # Set if the scheduler keeps routes.
    counted_layers: list[int]  # The layers whose tokens are counted by expert.
    experts: int
    captured: dict[str, Tensor | None]  # The other captures. None if no token wanted a row.
    captured_tokens: dict[str, list[int]]
    lost_peer: Tensor | None
    ended: torch.cuda.Event | None
    # For a speculative step: [2, 1 + drafts, sequences], whether a row ran and whether it was accepted.
    draft_outcomes: Tensor | None
    rebalanced: Rebalanced | None = None
    next_drafts: Tensor | None = None  # [decodes, drafts], padded with negative values.
    buffer_counts: Tensor | None = None

    def is_done(self) -> bool:
        return self.ended is None or self.ended.query()

    def result(self) -> StepResult:
        if self.ended is not None:
            self.ended.synchronize()
        if self.lost_peer is not None and self.lost_peer.item():
            raise RuntimeError("A rank did not come to a collective in time")
        result = StepResult(self.tokens.tolist(), by_slot(self.sample_logprobs), by_slot(self.prompt_logprobs))
        result.rebalanced = self.rebalanced
        if self.buffer_counts is not None:
            result.buffer_counts = self.buffer_counts.tolist()
        result.captured = {name: rows.numpy() for name, rows in self.captured.items() if rows is not None}
        ran, accepted, verified = (slice(None), None, 0) if self.draft_outcomes is None else self._drop_rejected(result)
        if self.routes is not None:
            routes = self.routes.numpy()
            if spec := self.routes_spec:
                result.captured[spec.name] = _kept(routes, accepted, verified).astype(spec.dtype)
            if self.counted_layers:
                by_layer = routes[ran].transpose(1, 0, 2)[self.counted_layers]
                result.expert_tokens = _tokens_by_expert(by_layer, self.experts)
        if self.next_drafts is not None:
            result.next_drafts = [[token for token in row if token >= 0] for row in self.next_drafts.tolist()]
        return result

    def _drop_rejected(self, result: StepResult) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns the rows that ran and those that were accepted, by sequence, and where the chunks' rows start."""
        assert self.draft_outcomes is not None
        ran, is_accepted = self.draft_outcomes.numpy().transpose(0, 2, 1)
        rows = np.arange(ran.size).reshape(ran.T.shape).T
        result.tokens = [result.tokens[row] for row in rows[is_accepted]] + result.tokens[ran.size :]
        counts = zip(ran.sum(1).tolist(), is_accepted.sum(1).tolist(), strict=True)
        result.drafts = [DraftOutcome(tried - 1, kept - 1) for tried, kept in counts if tried]
        for name, values in result.captured.items():
            if (asking := self.captured_tokens.get(name)) is None:
                result.captured[name] = _kept(values, rows[is_accepted], ran.size)
            else:
                is_kept = is_accepted[[row for row in asking if row < len(result.drafts)]]
                result.captured[name] = _kept(values, np.flatnonzero(is_kept), is_kept.size)
        return rows[ran], rows[is_accepted], ran.size


def _kept(values: np.ndarray, accepted: np.ndarray | None, verified: int) -> np.ndarray:
    """The accepted ones of the first `verified` rows, and all that follow them."""
    return values if accepted is None else np.concatenate([values[accepted], values[verified:]])


def _tokens_by_expert(routes: np.ndarray, experts: int) -> np.ndarray:
    """Narrow integers, since under DP attention each group sends them to rank 0 at every step."""
    layers = len(routes)
    keys = routes.reshape(layers, -1) + np.arange(layers)[:, None] * experts
    counts = np.bincount(keys.ravel(), minlength=layers * experts).reshape(layers, experts)
    return counts.astype(np.min_scalar_type(routes.shape[1]))
