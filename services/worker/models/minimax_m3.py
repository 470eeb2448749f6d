"""MiniMax-M3: GQA over the blocks of tokens that each KV head selects, and experts under MiniMax-M2's names."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import SeparateExperts
from trunkline.worker.models.decoder import Decoder

_PUBLISHED = "language_model.model."


class MiniMaxM3(Decoder):
    def __init__(self, builder: Builder) -> None:
        for unused in ("vision_tower.", "multi_modal_projector.", "patch_merge_mlp.", "mtp."):
            builder.weights.ignore(unused)
        # The others are transformers' in-memory names, with and without the vision tower.
        norms = (f"{prefix}norm.weight" for prefix in (_PUBLISHED, "model.language_model.", "model."))
        prefix = builder.weights.first_stored(*norms).removesuffix("norm.weight")
        self.head_name = "language_model.lm_head" if prefix == _PUBLISHED else "lm_head"
        builder.weights.conversions.renames |= {".indexer.": ".index_", ".mlp.": ".block_sparse_moe."}
        super().__init__(builder, prefix)

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        builder, block = self.builder, f"{layer}.block_sparse_moe"
        if builder.weights.has(f"{layer}.mlp.gate.weight"):
            return super().make_moe(spec, index, layer)
        router = GroupedTopKRouter(builder, spec, f"{block}.gate", f"{block}.e_score_correction_bias")
        storage = SeparateExperts(f"{block}.experts", ("w1", "w3", "w2"))
        return MixtureOfExperts(
            builder, spec, index, router, storage, SharedExpert(builder, spec, f"{block}.shared_experts")
        )
