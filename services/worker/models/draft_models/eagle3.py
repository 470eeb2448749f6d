"""EAGLE3. From the target's residuals at position i and token i + 1, it predicts token i + 2, as an MTP head does."""

import torch
from torch import Tensor

from trunkline.common.models.draft_models import Eagle3Spec
from trunkline.common.models.specs import GqaSpec
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.models.draft_models.base import DraftModel, DraftNorm


class Eagle3(DraftModel):
    spec: Eagle3Spec

    def __init__(self, builder: Builder, spec: Eagle3Spec, target: EmbeddingAndHead) -> None:
        super().__init__(builder, spec, target)
        count = len(spec.target_layers)
        self._state_norm = DraftNorm(builder, f"{self._names[0]}.hidden_norm")
        self._joint_norm = (
            DraftNorm(builder, "input_norm", count * builder.hidden.size) if spec.norm_before_fc else None
        )
        self._layer_norms = [DraftNorm(builder, f"fc_norm.{index}") for index in range(count * spec.fc_norm)]

    def first_states(self, tokens: int) -> Tensor:
        """From the target's residuals in the latest step."""
        states = self.target_states[:tokens]
        if self._layer_norms:
            states = torch.stack([norm(states[:, index]) for index, norm in enumerate(self._layer_norms)], dim=1)
        return self._fc(self._joint_norm(states.flatten(1)) if self._joint_norm else states.flatten(1))

    def __call__(self, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """`batch.token_ids` are those that follow its positions. Returns the logits' input, and the new states."""
        normed = self._state_norm(states)
        residual = normed if self.spec.norm_before_residual else states.clone()
        hidden = self._run_layers(torch.cat([self._embed(batch.token_ids)[1], normed], dim=1), residual, batch)
        return hidden, hidden if self.spec.norm_output else residual

    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str) -> GroupedQueryAttention:
        """The first layer reads the embedding and the state side by side."""
        return GroupedQueryAttention(builder, spec, name, builder.hidden.times(1 if self._attentions else 2))
