"""gpt-oss: its router and experts have biases, and tensor names of their own."""

from trunkline.common.models.specs import LayerSpec, MoeSpec
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import AlternatingExperts
from trunkline.worker.models.decoder import Decoder, usual_attention
from trunkline.worker.models.stack import Sublayer


def gpt_oss(builder: Builder) -> Decoder:
    return Decoder(builder, _layer)


def _layer(builder: Builder, spec: LayerSpec, index: int, name: str) -> list[Sublayer]:
    attention, moe = usual_attention(builder, spec[0], name), spec[1]
    assert isinstance(moe, MoeSpec)
    router = SoftmaxRouter(builder, moe, f"{name}.mlp.router", bias=True)
    return [attention, MixtureOfExperts(builder, moe, index, router, AlternatingExperts(f"{name}.mlp.experts"))]
