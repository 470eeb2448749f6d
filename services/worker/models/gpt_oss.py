"""gpt-oss: its router and experts have biases, and tensor names of their own."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import AlternatingExperts
from trunkline.worker.models.decoder import Decoder


class GptOss(Decoder):
    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        router = SoftmaxRouter(self.builder, spec, f"{layer}.mlp.router", bias=True)
        return MixtureOfExperts(self.builder, spec, index, router, AlternatingExperts(f"{layer}.mlp.experts"))
