"""Kimi K2.5 to K2.7: DeepSeek-V3's layers, stored beside a vision tower."""

from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder


class KimiK25(Decoder):
    def __init__(self, builder: Builder) -> None:
        builder.weights.ignore("vision_tower.")
        builder.weights.ignore("mm_projector.")
        if builder.weights.has("model.language_model.norm.weight"):  # Saved under transformers' in-memory names.
            super().__init__(builder, "model.language_model.")
        else:
            self.head_name = "language_model.lm_head"
            super().__init__(builder, "language_model.model.")
