"""DeepSeek-V4 Flash and Pro, under the publisher's tensor names.

Attention reads a short window, and most layers also read a KV cache compressed to 1/4 or 1/128 of its length. The
residual is several streams, mixed by hyper-connections. The first layers route by token id.
"""

from trunkline.common.models.specs import AttentionSpec, CompressedSpec, MoeSpec
from trunkline.worker.layers.attention.compressed import CompressedAttention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import HyperJoin
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import SeparateExperts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import MtpLayers, StreamsMtpInput
from trunkline.worker.models.stack import MakeJoin

_GATE_UP_DOWN = ("w1", "w3", "w2")
_PUBLISHED_NAMES = {  # Of the linear layers, by transformers' names, which LoRA adapters have.
    ".self_attn.q_a_proj.": ".attn.wq_a.",
    ".self_attn.q_b_proj.": ".attn.wq_b.",
    ".self_attn.kv_proj.": ".attn.wkv.",
    ".self_attn.o_b_proj.": ".attn.wo_b.",
    ".self_attn.compressor.kv_proj.": ".attn.compressor.wkv.",
    ".self_attn.compressor.gate_proj.": ".attn.compressor.wgate.",
    ".self_attn.compressor.indexer.kv_proj.": ".attn.indexer.compressor.wkv.",
    ".self_attn.compressor.indexer.gate_proj.": ".attn.indexer.compressor.wgate.",
    ".self_attn.compressor.indexer.q_b_proj.": ".attn.indexer.wq_b.",
    ".self_attn.compressor.indexer.scorer.weights_proj.": ".attn.indexer.weights_proj.",
    ".mlp.gate.": ".ffn.gate.",
    ".mlp.shared_experts.gate_proj.": ".ffn.shared_experts.w1.",
    ".mlp.shared_experts.up_proj.": ".ffn.shared_experts.w3.",
    ".mlp.shared_experts.down_proj.": ".ffn.shared_experts.w2.",
}


class DeepseekV4(Decoder):
    embedding_name, head_name = "embed", "head"

    def __init__(self, builder: Builder) -> None:
        builder.weights.ignore("mtp.")
        builder.weights.conversions.renames |= _PUBLISHED_NAMES
        # Some releases keep another kind of drafter under the same prefix.
        super().__init__(builder, "", has_mtp=builder.weights.is_dummy or builder.weights.has("mtp.0.hnorm.weight"))

    def make_attention(self, spec: AttentionSpec, layer: str) -> CompressedAttention:
        assert isinstance(spec, CompressedSpec)
        return CompressedAttention(self.builder, spec, f"{layer}.attn")

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        gate = f"{layer}.ffn.gate"
        router = GroupedTopKRouter(self.builder, spec, gate, f"{gate}.tid2eid" if spec.hashed else f"{gate}.bias")
        shared = SharedExpert(self.builder, spec, f"{layer}.ffn.shared_experts", _GATE_UP_DOWN)
        storage = SeparateExperts(f"{layer}.ffn.experts", _GATE_UP_DOWN)
        return MixtureOfExperts(self.builder, spec, index, router, storage, shared)

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        names = [(f"{layer}.hc_{kind}_", f"{layer}.{kind}_norm") for layer in layers for kind in ("attn", "ffn")]
        names.append((f"{final_prefix}hc_head_", f"{final_prefix}norm"))
        last = len(names) - 1
        return lambda index, placement: HyperJoin(self.builder, *names[index], placement, is_last=index == last)

    def make_mtp(self) -> MtpLayers:
        names = (f"mtp.0.{module}" for module in ("enorm", "hnorm", "e_proj", "h_proj"))
        mtp_input = StreamsMtpInput(self.builder, self.add_norm, self.add_norm, *names)
        return mtp_input, self.make_stack({"mtp.0": self.builder.spec.mtp_layers[0]}, "mtp.0.")
