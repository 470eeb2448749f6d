"""GraniteMoE: its router and experts have tensor names of their own."""

from trunkline.common.models.specs import LayerSpec, MoeSpec
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import StackedExperts, usual_experts
from trunkline.worker.models.decoder import Decoder, usual_attention
from trunkline.worker.models.stack import Sublayer


def granite_moe(builder: Builder) -> Decoder:
    return Decoder(builder, _layer)


def _layer(builder: Builder, spec: LayerSpec, index: int, name: str) -> list[Sublayer]:
    attention, moe, block = usual_attention(builder, spec[0], name), spec[1], f"{name}.block_sparse_moe"
    assert isinstance(moe, MoeSpec)
    if builder.weights.has(f"{block}.router.weight"):  # Saved under transformers' in-memory names.
        router, storage = f"{block}.router", usual_experts(builder.weights, f"{block}.experts")
    else:
        router = f"{block}.router.layer"
        storage = StackedExperts(f"{block}.input_linear.weight", f"{block}.output_linear.weight")
    return [attention, MixtureOfExperts(builder, moe, index, SoftmaxRouter(builder, moe, router), storage)]
