"""Nemotron 3: a layer is one norm and one mixer, which is Mamba-2, attention without RoPE, an MoE or an MLP."""

from trunkline.common.models.specs import AttentionSpec, DeltaNetSpec, GqaSpec, MoeSpec
from trunkline.worker.layers.attention.gated_delta_net import delta_nets
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.attention.mamba import Mamba2
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import Join
from trunkline.worker.layers.moe.latent import LatentMoe
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import ConcatMtpInput, MtpLayers
from trunkline.worker.models.stack import MakeJoin, Sublayer

_MTP_ATTENTION, _MTP_MOE = "mtp.layers.0", "mtp.layers.1"  # Together they are the head's one layer.


class NemotronH(Decoder):
    embedding_name, mlp_name = "embeddings", "mixer"

    def __init__(self, builder: Builder) -> None:
        weights = builder.weights
        weights.ignore("mtp.")
        prefix = "model." if weights.has("model.norm_f.weight") else "backbone."  # The first is transformers' own.
        weights.conversions.renames["model."] = prefix
        self._peers = delta_nets(builder, prefix, "mixer")
        is_stored = weights.is_dummy or weights.has(f"{_MTP_ATTENTION}.eh_proj.weight")
        super().__init__(builder, prefix, has_mtp=bool(builder.spec.mtp_layers) and is_stored)

    def make_attention(self, spec: AttentionSpec, layer: str) -> Sublayer:
        if isinstance(spec, DeltaNetSpec):
            return Mamba2(self.builder, spec, f"{layer}.mixer", self._peers)
        assert isinstance(spec, GqaSpec)
        return GroupedQueryAttention(self.builder, spec, f"{layer}.mixer")

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, name = self.builder, f"{_MTP_MOE if layer == _MTP_ATTENTION else layer}.mixer"
        storage = usual_experts(builder.weights, f"{name}.experts", gated=False)
        shared = SharedExpert(builder, spec, f"{name}.shared_experts")
        if spec.latent_dim:
            return LatentMoe(builder, spec, index, name, storage, shared)
        return MixtureOfExperts(builder, spec, index, GroupedTopKRouter(builder, spec, f"{name}.gate"), storage, shared)

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        names = [*(f"{layer}.norm" for layer in layers), f"{final_prefix}norm_f"]
        if layers == [_MTP_ATTENTION]:
            names[1:] = f"{_MTP_MOE}.norm", f"{_MTP_MOE}.final_layernorm"
        return lambda index, placement: Join(self.builder, names[index], 1.0, placement)

    def make_mtp(self) -> MtpLayers:
        names = (f"{_MTP_ATTENTION}.{module}" for module in ("enorm", "hnorm", "eh_proj"))
        mtp_input = ConcatMtpInput(self.builder, self.add_norm, *names)
        return mtp_input, self.make_stack({_MTP_ATTENTION: self.builder.spec.mtp_layers[0]}, "mtp.")
