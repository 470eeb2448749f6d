"""DeepSeek-V3, R1 and V3.2: the usual tensor names, with the MTP head stored as one more layer."""

from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder, usual_layer
from trunkline.worker.models.draft_head import ConcatMtpInput, MtpInput
from trunkline.worker.models.stack import Stack, usual_joins


def deepseek_v3(builder: Builder) -> Decoder:
    count, mtp_layers, weights = len(builder.spec.layers), builder.spec.mtp_layers, builder.weights
    for extra in range(len(mtp_layers)):
        weights.ignore(f"model.layers.{count + extra}.")
    mtp = f"model.layers.{count}"

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        mtp_input = ConcatMtpInput(builder, norm, f"{mtp}.enorm", f"{mtp}.hnorm", f"{mtp}.eh_proj")
        sublayers = usual_layer(builder, mtp_layers[0], count, mtp)
        return mtp_input, Stack(sublayers, usual_joins(builder, [mtp], f"{mtp}.shared_head.norm"))

    has_head = mtp_layers and (weights.is_dummy or weights.has(f"{mtp}.eh_proj.weight"))
    return Decoder(builder, make_head=head if has_head else None)
