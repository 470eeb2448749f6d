"""The pre-norm decoder that the families share, and its layers under transformers' usual tensor names."""

import pkgutil
from collections.abc import Callable

from torch import Tensor

from trunkline.common.models.families import FAMILIES
from trunkline.common.models.specs import AttentionSpec, GqaSpec, LayerSpec, MlaSpec, MlpSpec, MoeSpec
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.attention.mla import MultiHeadLatentAttention
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.layers.linear import Mlp
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import ScoredRouter, SoftmaxRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.models.draft_head import DraftHead, MakeHead
from trunkline.worker.models.stack import MakeJoin, Stack, Sublayer, usual_joins


def build_model(builder: Builder) -> "Decoder":
    return pkgutil.resolve_name(f"trunkline.worker.models.{FAMILIES[builder.spec.model_type].builder}")(builder)


def usual_mlp(builder: Builder, spec: MlpSpec | MoeSpec, index: int, layer: str, *, stacked: bool = False) -> Sublayer:
    name = f"{layer}.mlp"
    if isinstance(spec, MlpSpec):
        return Mlp(builder, spec, name)
    router = (SoftmaxRouter if spec.scoring == "softmax" else ScoredRouter)(builder, spec, f"{name}.gate")
    shared_name = f"{name}.shared_expert" if spec.shared_gate else f"{name}.shared_experts"
    shared = SharedExpert(builder, spec, shared_name) if spec.shared else None
    storage = usual_experts(builder.weights, f"{name}.experts", stacked=stacked)
    return MixtureOfExperts(builder, spec, index, router, storage, shared)


def usual_attention(builder: Builder, spec: AttentionSpec, layer: str) -> Sublayer:
    if isinstance(spec, MlaSpec):
        return MultiHeadLatentAttention(builder, spec, f"{layer}.self_attn")
    assert isinstance(spec, GqaSpec)
    return GroupedQueryAttention(builder, spec, f"{layer}.self_attn")


def usual_layer(builder: Builder, spec: LayerSpec, index: int, name: str) -> list[Sublayer]:
    return [usual_attention(builder, spec[0], name), usual_mlp(builder, spec[1], index, name)]


class Decoder:
    def __init__(
        self,
        builder: Builder,
        make_layer: Callable[[Builder, LayerSpec, int, str], list[Sublayer]] = usual_layer,
        *,
        prefix: str = "model",
        tables: tuple[str, str] | None = None,
        make_join: MakeJoin | None = None,
        make_head: MakeHead | None = None,
    ) -> None:
        """`tables` names the embedding and the LM head. `make_head` is given if the checkpoint has an MTP head."""
        spec = builder.spec
        self.layer_count = len(spec.layers)
        self.vocabulary = EmbeddingAndHead(builder, *(tables or (f"{prefix}.embed_tokens", "lm_head")))
        self.add_norm = builder.op(AddNorm, dim=spec.hidden_size, eps=spec.norm_eps, norm_offset=spec.norm_offset)
        names = [f"{prefix}.layers.{index}".removeprefix(".") for index in range(self.layer_count)]
        layers = [make_layer(builder, spec.layers[index], index, name) for index, name in enumerate(names)]
        joins = make_join or usual_joins(builder, names, f"{prefix}.norm", spec.embedding_scale, spec.sublayer_scale)
        self._stack = Stack([sublayer for layer in layers for sublayer in layer], joins)
        self.draft_head = None
        if make_head and builder.limits.needs_draft_head:
            self.draft_head = DraftHead(builder, self.vocabulary, self.add_norm, make_head)

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return [sublayer for sublayer in self._stack.sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, batch: Batch) -> Tensor:
        """Returns each token's hidden state after the final norm."""
        embedded = self.vocabulary.embed(batch.token_ids)
        residual = self._stack.rule.empty_residual(embedded.values)
        hidden = self._stack(embedded, residual, batch)
        if self.draft_head:
            self.draft_head.model_states[: len(hidden)] = self._stack.rule.draft_state(residual, hidden)
        return hidden
