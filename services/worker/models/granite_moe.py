"""GraniteMoE: its router and experts have tensor names of their own."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import StackedExperts, usual_experts
from trunkline.worker.models.decoder import Decoder


class GraniteMoe(Decoder):
    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, block = self.builder, f"{layer}.block_sparse_moe"
        if builder.weights.has(f"{block}.router.weight"):  # Saved under transformers' in-memory names.
            router, storage = f"{block}.router", usual_experts(builder.weights, f"{block}.experts")
        else:
            router = f"{block}.router.layer"
            storage = StackedExperts(f"{block}.input_linear.weight", f"{block}.output_linear.weight")
        return MixtureOfExperts(builder, spec, index, SoftmaxRouter(builder, spec, router), storage)
