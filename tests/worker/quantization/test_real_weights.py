"""Real models, quantised by the compressed-tensors library, against transformers on real text."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from tests.support import stepping
from tests.support.reference import Reference
from tests.support.spellings import compressed
from trunkline.common.model_files import locate

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.slow

from compressed_tensors import quantization as library  # noqa: E402
from compressed_tensors.compressors import BaseCompressor, ModelCompressor  # noqa: E402
from compressed_tensors.compressors.format import infer_module_format  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams  # noqa: E402

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def scheme_of(preset, **weights):
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def calibrated(weight, scheme):
    """Scales and zero points from each group's range."""
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    return {"weight_scale": scales, "weight_zero_point": zeros}


def assert_same_logprobs(folder, reference, name):
    text = AutoTokenizer.from_pretrained(name).encode(random.__doc__)[:64]
    tokens, logprobs, _ = stepping.generate(stepping.start(folder, max_running_requests=2), text, 1)
    with torch.inference_mode():
        expected = reference(torch.tensor([text])).logits[0].log_softmax(-1)
    assert tokens == [expected[-1].argmax()]
    np.testing.assert_allclose(logprobs, expected[range(len(text)), text[1:] + tokens], atol=1e-3)
    assert logprobs.mean() > -5  # It is still a language model: chance is about -11.


@pytest.mark.parametrize(("preset", "weights"), [("W4A16_ASYM", {"group_size": 64}), ("FP8_DYNAMIC", {})])
def test_smollm2_as_the_library_saves_it(tmp_path, preset, weights):
    model, scheme = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), scheme_of(preset, **weights)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        for name, values in calibrated(module.weight.data, scheme).items():
            getattr(module, name, values).data.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    for module in reference.modules():
        module.quantization_enabled = False  # On a CPU, trunkline does not round activations.
    assert_same_logprobs(tmp_path, reference, SMOLLM)


@pytest.mark.parametrize(("preset", "stacked"), [("W4A16", False), ("FP8_DYNAMIC", True)])
def test_granite(tmp_path, preset, stacked):
    """The library takes a matrix at a time. Experts are then stored one by one, or stacked again as IBM does."""
    source, scheme = Path(locate(GRANITE, None, weights=True)), scheme_of(preset)
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    reference, stored = Reference(GRANITE).model, load_file(source / "model.safetensors")

    def quantize(weight):
        """Also leaves what the library decodes in the reference's `weight`."""
        parts = compressor.compress({"weight": weight, **calibrated(weight, scheme)}, scheme)
        weight.copy_(compressor.decompress(parts, scheme)["weight"])
        return parts

    for index, layer in enumerate(reference.model.layers):
        name, experts = f"model.layers.{index}", layer.block_sparse_moe.experts
        modules = {f"self_attn.{part}_proj": getattr(layer.self_attn, f"{part}_proj").weight.data for part in "qkvo"}
        modules = {module: quantize(weight) for module, weight in modules.items()}
        for stack, weights, parts in (
            ("input_linear", experts.gate_up_proj.data, ("gate_proj", "up_proj")),
            ("output_linear", experts.down_proj.data, ("down_proj",)),
        ):
            del stored[f"{name}.block_sparse_moe.{stack}.weight"]
            if stacked:
                each = [quantize(weight) for weight in weights]
                modules[f"block_sparse_moe.{stack}"] = {key: torch.stack([one[key] for one in each]) for key in each[0]}
                continue
            for expert, weight in enumerate(weights):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    modules[f"block_sparse_moe.experts.{expert}.{part}"] = quantize(rows)
        for module, parts in modules.items():
            stored.pop(f"{name}.{module}.weight", None)
            stored |= {f"{name}.{module}.{key}": tensor.contiguous() for key, tensor in parts.items()}
    save_file(stored, tmp_path / "model.safetensors")
    stated = compressed([scheme.model_dump(mode="json")], ignore=["lm_head"])
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    try:
        assert_same_logprobs(tmp_path, reference, GRANITE)
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep its gigabyte.
