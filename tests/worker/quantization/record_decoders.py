"""Records how AutoAWQ and AutoRound decode random words, in decoded.json. Both packages are too large to depend on.

pip install --no-deps --no-build-isolation --target FOLDER autoawq==0.2.9 auto-round==0.16.1
python -m tests.worker.quantization.record_decoders FOLDER
"""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

RECORDED = Path(__file__).with_name("decoded.json")
INPUTS, OUTPUTS, GROUP = 32, 32, 16


def words(*shape, highest=15):
    return sum(torch.randint(highest + 1, shape) << 4 * nibble for nibble in range(8)).int()


def record(folder):
    torch.manual_seed(0)
    scales = torch.randint(1, 9, (INPUTS // GROUP, OUTPUTS)).half()  # Whole numbers keep the file short.
    awq = {"qweight": words(INPUTS, OUTPUTS // 8), "qzeros": words(INPUTS // GROUP, OUTPUTS // 8), "scales": scales}
    decode = runpy.run_path(f"{folder}/awq/utils/packing_utils.py")["dequantize_gemm"]
    awq["decoded"] = decode(**awq, bits=4, group_size=GROUP).T

    # Its package imports `datasets`, which the layer does not need.
    helpers = mock.Mock(SUPPORTED_BITS=[4], GenericBitPackingMixin=type("Mixin", (), {}))
    helpers.requires_generic_bit_packing.return_value = False
    names = "auto_round.utils", "auto_round.utils.bit_packing", "auto_round_extension.torch.qlinear_torch"
    sys.modules |= dict.fromkeys(names, helpers)
    layer = runpy.run_path(f"{folder}/auto_round_extension/torch/qlinear_torch_zp.py")["QuantLinear"]
    layer = layer(4, GROUP, INPUTS, OUTPUTS, bias=False)
    gptq = {"qweight": words(INPUTS // 8, OUTPUTS), "qzeros": words(*layer.qzeros.shape, highest=14), "scales": scales}
    layer.load_state_dict(gptq)
    gptq["decoded"] = layer(torch.eye(INPUTS)).T

    formats = {"awq": awq, "gptq": gptq}
    lists = {name: {part: tensor.int().tolist() for part, tensor in parts.items()} for name, parts in formats.items()}
    RECORDED.write_text(json.dumps(lists, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
