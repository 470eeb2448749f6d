"""GraniteMoE: its router and experts have tensor names of their own."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import StackedExperts, usual_experts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.quantization.base import find_tensor


class GraniteMoe(Decoder):
    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, block = self.builder, f"{layer}.block_sparse_moe"
        weights, stacks = builder.weights, (f"{block}.input_linear.weight", f"{block}.output_linear.weight")
        # The published names, or those that transformers has in memory.
        router = weights.first_stored(f"{block}.router.layer.weight", f"{block}.router.weight").removesuffix(".weight")
        is_published = weights.is_dummy or find_tensor(weights, stacks[0], "", "_packed")
        storage = StackedExperts(*stacks) if is_published else usual_experts(weights, f"{block}.experts")
        in_memory = ".router.weight", ".experts.gate_up_proj", ".experts.down_proj"
        published = ".router.layer.weight", ".input_linear.weight", ".output_linear.weight"
        weights.conversions.renames.update(zip(in_memory, published, strict=True))
        return MixtureOfExperts(builder, spec, index, SoftmaxRouter(builder, spec, router), storage)
