"""DFlash. One pass over a block, the last known token and then mask tokens, predicts all drafts.

Its KV cache comes from the target's residuals. A block's own entries lie past the sequence's end, and are overwritten.
"""

from typing import Any

from msgspec.structs import replace
from torch import Tensor

from trunkline.common.models.draft_models import DFlashSpec
from trunkline.common.models.specs import GqaSpec
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.models.draft_models.base import DraftModel, DraftNorm


class _BlockAttention(GroupedQueryAttention):
    def __init__(self, builder: Builder, spec: GqaSpec, name: str, *, is_causal: bool) -> None:
        """A config's window counts the tokens before a block, and an op's counts back from the token that attends."""
        window = spec.window and spec.window + 1 + (0 if is_causal else builder.limits.drafts)
        super().__init__(builder, replace(spec, window=window), name)
        self._is_causal, self._padding_slot = is_causal, builder.limits.sequences

    def _plan_decodes(self, batch: Batch) -> Any:
        """A token sees all of its block by attending as if it were the last."""
        if self._is_causal:
            return super()._plan_decodes(batch)
        ends = batch.positions.view(1 + batch.drafts, -1).amax(0).repeat(1 + batch.drafts)
        ends.masked_fill_(batch.slots == self._padding_slot, 0)
        return self._decode.plan(batch.state[self._cache].page_table, batch.slots, ends)


class DFlash(DraftModel):
    spec: DFlashSpec

    def __init__(self, builder: Builder, spec: DFlashSpec, target: EmbeddingAndHead) -> None:
        super().__init__(builder, spec, target)
        self._context_norm = DraftNorm(builder, "hidden_norm")

    def store_context(self, batch: Batch) -> None:
        """Fills every layer's KV cache for the tokens of the target's latest step."""
        context = self._context_norm(self._fc(self.target_states[: len(batch.slots)].flatten(1)))
        for attention in self._attentions:
            attention.store(context, batch)

    def __call__(self, batch: Batch) -> Tensor:
        """`batch` holds the blocks, in the order of a speculative step. Returns the logits' input."""
        residual, x = self._embed(batch.token_ids)
        return self._run_layers(x, residual, batch)

    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str) -> GroupedQueryAttention:
        return _BlockAttention(builder, spec, name, is_causal=bool(spec.window) and self.spec.is_window_causal)
