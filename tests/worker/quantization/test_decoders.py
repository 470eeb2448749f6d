"""One module in each spelling, against the libraries that write it."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support import spellings
from tests.support.spellings import SCHEMES, bind, compressed
from tests.worker.quantization.record_decoders import GROUP, RECORDED
from trunkline.common.models.config import Config
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.weights import Shard, Weights
from trunkline.worker.quantization.base import StoredMatrix
from trunkline.worker.quantization.registry import read_quantization

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme

WEIGHT = torch.randn(256, 384, generator=torch.Generator().manual_seed(0)) / 20


def assert_decodes(folder, stated, parts, expected, **tolerance):
    """Whole, and as a shard that starts inside a word of zero points and inside a group."""
    save_file({f"mlp.proj.{name}": part.contiguous() for name, part in parts.items()}, folder / "model.safetensors")
    quantization = read_quantization(folder, Config({"model_type": "llama", "quantization_config": stated}), None)
    outputs, width = expected.shape
    for start, first in ((0, 0), (4, width // 4)):
        rows, inputs = Shard(outputs, start, outputs - 3 * start), Shard(width, first, first or width)
        weights = Weights(list_tensors(folder), torch.float32, torch.device("cpu"))
        format = quantization.format_of(weights, "mlp.proj")
        if first % format.input_multiple:
            inputs = Shard.whole(width)
        format = format.sharded([*rows[1:], *inputs[1:]], [inputs])
        matrix = format.declare(weights, rows.size, inputs.size)
        format.read(StoredMatrix(weights, "mlp.proj", rows, inputs, lambda field, to=matrix: getattr(to, field)[None]))
        weights.verify()
        weights.load()
        decoded = format.dequantize(matrix, torch.float32)
        torch.testing.assert_close(decoded, expected[rows.span, inputs.span], **{"rtol": 1e-6, "atol": 0} | tolerance)


def decompressed(name, parts):
    """By compressed-tensors, which computes in the dtype of the scales."""
    group = SCHEMES[name].group("Linear")
    parts = {key: part.float() if part.dtype == torch.bfloat16 else part for key, part in parts.items()}
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    weight = compressor.decompress(parts, QuantizationScheme.model_validate(group))["weight"]
    # It gives NVFP4 in bfloat16, with a rounded scale.
    return weight.float(), {"rtol": 2**-7} if name.startswith("nvfp4") else {}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(tmp_path, name):
    parts, _ = SCHEMES[name].encode(WEIGHT)
    expected, tolerance = decompressed(name, parts)
    assert_decodes(tmp_path, compressed([SCHEMES[name].group("Linear")]), parts, expected, **tolerance)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


@pytest.mark.parametrize(
    ("stated", "encode", "twin"),
    [
        (modelopt("NVFP4"), spellings.nvfp4, "nvfp4"),
        (modelopt("W4A16_NVFP4"), bind(spellings.nvfp4, inputs=False), "nvfp4"),
        (modelopt("W4A16_NVFP4"), spellings.nvfp4, "nvfp4"),
        (modelopt("FP8"), bind(spellings.row_fp8, shape=(), inputs="input_scale"), "fp8_tensor"),
        (modelopt("W8A16_FP8"), bind(spellings.row_fp8, shape=()), "fp8_tensor"),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), bind(spellings.row_fp8, shape=(-1,)), "fp8_channel"),
        (modelopt("fp8_pb_wo"), bind(spellings.block_fp8, four_axes=True), "fp8_block"),
        (modelopt("FP8_BLOCK_SCALES"), spellings.block_fp8, "fp8_block"),
        (modelopt("MXFP8"), spellings.mxfp8, "mxfp8"),
        ({"quant_method": "mxfp8"}, bind(spellings.mxfp8, name="weight_scale_inv"), "mxfp8"),
        ({"quant_method": "fp8"}, bind(spellings.row_fp8, shape=(), inputs="input_scale"), "fp8_tensor"),
        (
            {"quant_method": "fp8", "activation_scheme": "static", "fmt": "float8_e4m3fn"},
            bind(spellings.row_fp8, shape=(1, 1), name="weight_scale_inv", inputs="activation_scale"),
            "fp8_tensor",
        ),
    ],
)
def test_other_names_for_the_layouts_of_compressed_tensors(tmp_path, stated, encode, twin):
    expected, tolerance = decompressed(twin, SCHEMES[twin].encode(WEIGHT)[0])
    assert_decodes(tmp_path, stated, encode(WEIGHT)[0], expected, **tolerance)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_autoawq_and_autoround(tmp_path, method):
    recorded = json.loads(RECORDED.read_text())[method]
    parts = {name: torch.tensor(values, dtype=torch.int32) for name, values in recorded.items()}
    expected, parts["scales"] = parts.pop("decoded").float(), parts["scales"].half()
    assert_decodes(tmp_path, {"quant_method": method, "bits": 4, "group_size": GROUP, "sym": False}, parts, expected)


@pytest.mark.parametrize(
    ("stated", "options"),
    [
        ({"group_size": 256}, {"group": 256}),
        ({"group_size": -1, "desc_act": True, "sym": False}, {"group": -1, "symmetric": False}),
        (
            {"group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"},
            {"group": 64, "symmetric": False, "less": 0},
        ),
        ({"group_size": 128, "dynamic": {"+:.*pro": {"group_size": 32}, "-:other": {}}}, {"group": 32}),
    ],
)
def test_variants_of_gptq(tmp_path, stated, options):
    parts, expected = spellings.gptq(WEIGHT, **options)
    assert_decodes(tmp_path, {"quant_method": "gptq", **stated}, parts | {"bias": torch.zeros(256)}, expected)
