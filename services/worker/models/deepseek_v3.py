"""DeepSeek-V3, R1 and V3.2, GLM and Kimi K2: the usual tensor names, with the MTP head stored as one more layer."""

from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import ConcatMtpInput, MtpLayers


class DeepseekV3(Decoder):
    def __init__(self, builder: Builder, prefix: str = "model.") -> None:
        count, mtp_layers, weights = len(builder.spec.layers), builder.spec.mtp_layers, builder.weights
        for extra in range(len(mtp_layers)):
            weights.ignore(f"{prefix}layers.{count + extra}.")
        is_stored = weights.is_dummy or weights.has(f"{prefix}layers.{count}.hnorm.weight")
        self._mtp_name = f"{prefix}layers.{count}"
        super().__init__(builder, prefix, has_mtp=bool(mtp_layers) and is_stored)

    def make_mtp(self) -> MtpLayers:
        name = self._mtp_name
        mtp_input = ConcatMtpInput(self.builder, self.add_norm, f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj")
        return mtp_input, self.make_stack({name: self.builder.spec.mtp_layers[0]}, f"{name}.shared_head.")
