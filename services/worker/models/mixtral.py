"""Mixtral and MiniMax-M2: their routers and experts have tensor names of their own."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter, SoftmaxRouter
from trunkline.worker.layers.moe.weights import SeparateExperts, usual_experts
from trunkline.worker.models.decoder import Decoder


class Mixtral(Decoder):
    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, block = self.builder, f"{layer}.mlp"
        if builder.weights.has(f"{block}.gate.weight"):  # Saved under transformers' in-memory names.
            storage = usual_experts(builder.weights, f"{block}.experts")
        else:
            block = f"{layer}.block_sparse_moe"
            storage = SeparateExperts(f"{block}.experts", ("w1", "w3", "w2"))
            builder.weights.conversions.renames[".mlp."] = ".block_sparse_moe."
        if spec.scoring == "softmax":
            return MixtureOfExperts(builder, spec, index, SoftmaxRouter(builder, spec, f"{block}.gate"), storage)
        router = GroupedTopKRouter(builder, spec, f"{block}.gate", f"{block}.e_score_correction_bias")
        return MixtureOfExperts(builder, spec, index, router, storage)
