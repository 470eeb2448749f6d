"""A format that the product lacks is added by one class and one entry in the registry, as docs/extending.md says."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import ranks, stepping
from tests.support.checkpoints import write_checkpoint
from tests.support.int8_format import GroupedInt8, generate_with_int8
from tests.support.reference import Reference
from tests.support.updates import rewritten, upside_down
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.registry import CPU, DETERMINISTIC_GPU, GPU, KERNELS, load_kernel
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.quantization import registry

PROMPT = np.random.default_rng(0).integers(3, 259, 24).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The INT8 checkpoint, whose first attention stays unquantised, and the same weights in float32."""
    root = tmp_path_factory.mktemp("int8")
    folder = write_checkpoint(root / "int8", "qwen3_moe", num_experts=8)
    twin, stored, wide = shutil.copytree(folder, root / "wide"), {}, {}
    for name, tensor in load_file(twin / "model.safetensors").items():
        stored[name] = wide[name] = tensor.clone()
        if name.endswith("_proj.weight") and "0.self_attn" not in name:
            groups = tensor.float().unflatten(1, (-1, 16))
            steps = groups.abs().amax(2, keepdim=True) / 100
            codes = (groups / steps).round()
            stored[name], stored[f"{name}_step"] = codes.flatten(1).to(torch.int8), steps[..., 0].contiguous()
            wide[name] = (codes * steps).flatten(1)
    for path, tensors in ((folder, stored), (twin, wide)):
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "int8", "group_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, twin


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "DETECTORS", [*registry.DETECTORS, GroupedInt8.detect])


def test_it_matches_transformers_at_one_rank_and_sharded(folders):
    reference = Reference(folders[1])
    ids = PROMPT + reference.greedy(PROMPT, 4)
    expected = reference.forward(ids[:-1]).logprobs[range(len(ids) - 1), ids[1:]]
    results = ranks.on_ranks(ParallelLayout(tp=2), generate_with_int8, folders[0], PROMPT, 4, {})
    for tokens, logprobs, _ in [stepping.generate(stepping.start(folders[0]), PROMPT, 4), *results]:
        assert PROMPT + tokens == ids
        np.testing.assert_allclose(logprobs, expected, atol=1e-3)


def test_it_stays_packed_and_takes_updates(folders, tmp_path):
    other = rewritten(folders[0], tmp_path / "other", upside_down)
    model, fresh, wide = (stepping.start(folder) for folder in (folders[0], other, folders[1]))
    assert model.metadata.weight_bytes < 0.5 * wide.metadata.weight_bytes
    reloader = Reloader(model.weights, model.meta_weights)
    reloader.stage_checkpoint(list_tensors(other))
    reloader.commit()
    np.testing.assert_array_equal(*(stepping.generate(each, PROMPT, 2)[1] for each in (model, fresh)))


def test_deterministic_mode_on_a_cpu_needs_only_its_random_inputs(folders, monkeypatch):
    with pytest.raises(StartupError, match=r"cannot be promised: .* GroupedInt8 has no random_field"):
        stepping.start(folders[0], enable_deterministic_inference=True)

    def random_field(format, name, field, random, dtype, std):
        return (random.normal(*field.shape).clamp(-3, 3) * field.dummy.std + field.dummy.mean).to(field.dtype)

    monkeypatch.setattr(GroupedInt8, "random_field", random_field)
    models = stepping.start(folders[0], enable_deterministic_inference=True), stepping.start(folders[1])
    np.testing.assert_allclose(*(stepping.generate(each, PROMPT, 2)[1] for each in models), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (GemmOp, {"inputs": 256, "outputs": 256, "out_dtype": torch.bfloat16}),
        (Experts, {"experts": 4, "local_experts": 4, "top_k": 2, "hidden": 256, "intermediate": 256}),
        (GroupedLinear, {"groups": 2, "rows": 128, "columns": 256, "used": range(128)}),
    ],
)
def test_no_fast_kernel_lists_it(kind, shapes):
    pytest.importorskip("triton")
    op = kind(dtype=torch.bfloat16, device=torch.device("cpu"), format=GroupedInt8(16), **shapes)
    for path in (path for name, _, path, use in KERNELS if name == op.name and use & (GPU | CPU | DETERMINISTIC_GPU)):
        kernel = load_kernel(op, path)
        assert (
            kernel.formats and kernel.unsupported_format() == "it takes no INT8 weights" and kernel.unsupported_reason()
        )
