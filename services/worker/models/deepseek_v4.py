"""DeepSeek-V4 Flash and Pro, under the publisher's tensor names.

Attention reads a short window, and most layers also read the history compressed to 1/4 or 1/128 of its length. The
residual is several streams, mixed by hyper-connections. The first layers route by token id.
"""

from trunkline.common.models.specs import CompressedSpec, LayerSpec, MoeSpec
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.compressed import CompressedAttention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.hyper_join import HyperJoin
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import ScoredRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import SeparateExperts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import MtpInput, StreamsMtpInput
from trunkline.worker.models.stack import MakeJoin, Stack, Sublayer
from trunkline.worker.parallel.communicator import Placement

_GATE_UP_DOWN = ("w1", "w3", "w2")


def deepseek_v4(builder: Builder) -> Decoder:
    builder.weights.ignore("mtp.")
    count = len(builder.spec.layers)

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        mtp_input = StreamsMtpInput(builder, norm, "mtp.0")
        sublayers = _layer(builder, builder.spec.mtp_layers[0], count, "mtp.0")
        return mtp_input, Stack(sublayers, _joins(builder, ["mtp.0"], "mtp.0."))

    # Some releases keep another kind of drafter under the same prefix.
    make_head = head if builder.weights.is_dummy or builder.weights.has("mtp.0.e_proj.weight") else None
    joins = _joins(builder, [f"layers.{index}" for index in range(count)], "")
    return Decoder(builder, _layer, prefix="", tables=("embed", "head"), make_join=joins, make_head=make_head)


def _layer(builder: Builder, spec: LayerSpec, index: int, name: str) -> list[Sublayer]:
    compressed, moe = spec
    assert isinstance(compressed, CompressedSpec) and isinstance(moe, MoeSpec)
    attention = CompressedAttention(builder, compressed, f"{name}.attn")
    router = ScoredRouter(builder, moe, f"{name}.ffn.gate", "tid2eid" if moe.hashed else "bias")
    shared = SharedExpert(builder, moe, f"{name}.ffn.shared_experts", _GATE_UP_DOWN)
    storage = SeparateExperts(f"{name}.ffn.experts", _GATE_UP_DOWN)
    return [attention, MixtureOfExperts(builder, moe, index, router, storage, shared)]


def _joins(builder: Builder, layers: list[str], last_prefix: str) -> MakeJoin:
    def join(sublayer: int, placement: Placement) -> HyperJoin:
        if sublayer == 2 * len(layers):
            return HyperJoin(builder, f"{last_prefix}hc_head", f"{last_prefix}norm", placement, is_last=True)
        name, kind = layers[sublayer // 2], ("attn", "ffn")[sublayer % 2]
        return HyperJoin(builder, f"{name}.hc_{kind}", f"{name}.{kind}_norm", placement, is_last=False)

    return join
