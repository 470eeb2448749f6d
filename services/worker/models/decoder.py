"""The pre-norm decoder that the families share."""

import functools
import pkgutil
from typing import NamedTuple

from torch import Tensor

from trunkline.common.models.families import FAMILIES
from trunkline.common.models.specs import AttentionSpec, GqaSpec, LayerSpec, MlaSpec, MlpSpec, MoeSpec, sublayer_count
from trunkline.common.models.vision import ServedVision
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.attention.mla import MultiHeadLatentAttention
from trunkline.worker.layers.attention.sparse_gqa import SparseGqa
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.layers.images import ImageTokens
from trunkline.worker.layers.join import Join
from trunkline.worker.layers.linear import Mlp
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter, SoftmaxRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.layers.rope import rope_table
from trunkline.worker.layers.token_shard import token_sharder
from trunkline.worker.models.activations import ActivationBuffer
from trunkline.worker.models.draft_head import DraftHead, MtpLayers
from trunkline.worker.models.draft_models.base import DraftModel
from trunkline.worker.models.stack import MakeJoin, Stack, Sublayer
from trunkline.worker.models.vision.tower import VisionTower


def build_model(builder: Builder) -> "Decoder":
    return pkgutil.resolve_name(f"trunkline.worker.models.{FAMILIES[builder.spec.model_type].builder}")(builder)


class LayerSize(NamedTuple):
    weight_bytes: int
    states: int  # How many entries of the KV cache it declares.


class Decoder:
    """It reads transformers' usual tensor names. A family with others, or with an MTP head, overrides those parts."""

    embedding_name, head_name = "embed_tokens", "lm_head"
    mlp_name = "mlp"

    def __init__(self, builder: Builder, prefix: str = "model.", *, has_mtp: bool = False) -> None:
        """`prefix` comes before the names of the embedding, the layers and the final norm."""
        self.builder, spec = builder, builder.spec
        self.layer_count = len(spec.layers)
        self.embed_head = EmbeddingAndHead(builder, prefix + self.embedding_name, self.head_name)
        self.add_norm = builder.op(AddNorm, dim=spec.hidden_size, eps=spec.norm_eps, norm_offset=spec.norm_offset)
        self.tower = VisionTower(builder, builder.vision) if builder.vision and not builder.layers.start else None
        if builder.vision:
            builder.images = self._make_image_tokens(builder.vision)
        layers = {f"{prefix}layers.{index}": layer for index, layer in enumerate(spec.layers)}
        self.layer_sizes: list[LayerSize] = []
        self._stack = stack = self.make_stack(layers, prefix, own := builder.layers)
        if self.tower and (images := builder.images):
            for count in range(1, 1 + self.deepstack_layers):
                stack.additions[sublayer_count(spec.layers[:count])] = functools.partial(images.add_features, count)
        # In a pipeline: what comes from the stage before, and what goes to the next.
        self.entering = ActivationBuffer(builder, stack, own.start) if own.start else None
        self.leaving = None if builder.is_last_stage else ActivationBuffer(builder, stack, own.stop)
        self._shard_tokens = token_sharder(builder)
        self.draft_model: DraftModel | None = None
        self.draft_head = None
        if has_mtp and builder.limits.needs_draft_head and builder.is_last_stage:
            self.draft_head = DraftHead(builder, self.embed_head, self.make_mtp)

    def __call__(self, step: Batch) -> Tensor:
        """Returns each token's hidden state after the final norm, or the next stage's input."""
        batch = (tokens := self._shard_tokens(step)).batch
        for hook in self.builder.forward_pre_hooks:
            hook(batch)
        if self.entering:
            x, residual = self.entering.read(batch)
            hidden, states = self._stack.resume(x, residual, batch)
        else:
            embedded = self.embed_head.embed(batch.token_ids)
            residual = self._stack.first_join.empty_residual(embedded.values)
            if self.builder.images:
                assert isinstance(residual, Tensor)
                self.builder.images.embed(embedded.values, residual, batch)
            hidden, states = self._stack(embedded, residual, batch)
        if self.leaving:
            self.leaving.write(hidden, residual, batch)
        if self.draft_head:
            self.draft_head.target_states[: len(step.token_ids)] = tokens.whole(states)
        tokens.finish()
        return tokens.whole(hidden)

    def attach(self, model: DraftModel) -> None:
        """From now on, each step leaves the residuals that this separate draft model reads."""
        self.draft_model = model
        for index, layers in enumerate(model.spec.target_layers):
            self._stack.taps.setdefault(sublayer_count(self.builder.spec.layers[:layers]), []).append(
                model.target_states[:, index]
            )

    @property
    def deepstack_layers(self) -> int:
        """Image features are added after this many first layers, so those belong to the tower's pipeline stage."""
        return len(self.builder.vision.spec.deepstack) if self.builder.vision else 0

    @property
    def top_k(self) -> int:
        """The experts that a token is routed to in a layer, even if this stage has no such layer."""
        return max((mlp.top_k for _, mlp in self.builder.spec.layers if isinstance(mlp, MoeSpec)), default=0)

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return self._stack.expert_layers

    def make_stack(self, layers: dict[str, LayerSpec], final_prefix: str, own: range | None = None) -> Stack:
        """`own` are the indices of the main layers to build. It is None for a draft head."""
        builder, names = self.builder, [*layers]
        sublayers: list[Sublayer] = []
        for index in own or range(len(layers)):
            attention, mlp = layers[name := names[index]]
            weight_bytes, states = builder.weights.bytes, len(builder.states)
            if attention:
                sublayers.append(self.make_attention(attention, name))
            if isinstance(mlp, MlpSpec):
                sublayers.append(Mlp(self.builder, mlp, f"{name}.{self.mlp_name}"))
            elif mlp:
                sublayers.append(self.make_moe(mlp, index, name))
            if own:
                self.layer_sizes.append(LayerSize(builder.weights.bytes - weight_bytes, len(builder.states) - states))
        first = sublayer_count(builder.spec.layers[: own.start]) if own else 0
        return Stack(sublayers, self.make_joins(names, final_prefix), first)

    def make_attention(self, spec: AttentionSpec, layer: str) -> Sublayer:
        if isinstance(spec, MlaSpec):
            return MultiHeadLatentAttention(self.builder, spec, f"{layer}.self_attn")
        assert isinstance(spec, GqaSpec)
        return (SparseGqa if spec.indexer else GroupedQueryAttention)(self.builder, spec, f"{layer}.self_attn")

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, name = self.builder, f"{layer}.mlp"
        router = (SoftmaxRouter if spec.scoring == "softmax" else GroupedTopKRouter)(builder, spec, f"{name}.gate")
        shared_name = f"{name}.shared_expert" if spec.shared_gate else f"{name}.shared_experts"
        shared = SharedExpert(builder, spec, shared_name) if spec.shared else None
        storage = usual_experts(builder.weights, f"{name}.experts", stacked=self.stacks_experts(layer))
        return MixtureOfExperts(builder, spec, index, router, storage, shared)

    def stacks_experts(self, layer: str) -> bool:
        """Whether the publisher stores this layer's experts in two tensors. Only dummy weights cannot tell."""
        return False

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        spec, norms = self.builder.spec, ("input_layernorm", "post_attention_layernorm")
        names = [*(f"{layer}.{norm}" for layer in layers for norm in norms), f"{final_prefix}norm"]
        scales = [spec.embedding_scale, *[spec.sublayer_scale] * 2 * len(layers)]
        return lambda index, placement: Join(self.builder, names[index], scales[index], placement)

    def make_mtp(self) -> MtpLayers:
        raise NotImplementedError

    def _make_image_tokens(self, vision: ServedVision) -> ImageTokens:
        """Only the stage with the tower has an encoder cache."""
        builder, limits = self.builder, self.builder.limits
        [rope] = {each.rope for each, _ in builder.spec.layers + builder.spec.mtp_layers if isinstance(each, GqaSpec)}
        cos_sin = rope_table(builder, rope, spare_rows=1 + limits.step_tokens)
        rows = 1 + vision.cache_tokens if self.tower else 0
        features = builder.scratch("encoder cache", 1 + self.deepstack_layers, rows, builder.spec.hidden_size)
        return ImageTokens(cos_sin, limits.context_length, vision.spec.mrope_section, limits.sequences + 1, features)
