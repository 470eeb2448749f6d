"""A model that is sent a trainer's tensors equals one that started from a checkpoint of the same weights."""

import random

import numpy as np
import pytest
import torch

from tests.support import spellings, stepping
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.quantize import quantize_checkpoint
from tests.support.reference import Reference
from tests.support.updates import PREFIX, in_memory, rewritten, tensors_of
from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.quantization.fp8 import E4M3_MAX

WIDTHS = {"hidden_size": 160, "head_dim": 96, "moe_intermediate_size": 192, "num_experts": 4, "num_hidden_layers": 2}
EXPERTS = "model.layers.0.mlp.experts"


def write(folder, seed, family="qwen3_moe"):
    return write_checkpoint(folder / str(seed), family, seed=seed, **(WIDTHS if family == "qwen3_moe" else {}))


def fused(folder):
    return rewritten(folder, folder.with_suffix(".fused"), lambda _: in_memory(folder))


def start(folder, **flags):
    engine = Engine(folder, disable_radix_cache=True, **flags)
    return engine, Reloader(engine._executor.weights, engine._executor.meta_weights)


def logprobs(engine):
    return engine.generate([PREFIX[:20]], 2, score_prompts=True)[0].logprobs


def assert_becomes(served, tensors, expected, **flags):
    (engine, reloader), wanted = start(served, **flags), logprobs(Engine(expected, **flags))
    assert logprobs(engine) != wanted
    units = reloader.stage_tensors(tensors.items())
    reloader.commit()
    np.testing.assert_allclose(logprobs(engine), wanted, atol=1e-5)
    weights = engine._executor.weights
    assert sorted(units) == sorted(weights.units(weights.expected_names))  # So a late worker counts as up to date.


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_transformers_state_dict_is_taken(tmp_path, family):
    old, new = (write(tmp_path, seed, family) for seed in (0, 1))
    assert in_memory(new).keys() != tensors_of(new).keys()
    assert_becomes(old, in_memory(new), new)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe", "nemotron_h"])
def test_names_that_transformers_changes_in_memory_reach_the_same_weights(tmp_path, family):
    """The twin has the published weights, unquantised."""
    _, twin = SMALL[family].write(tmp_path)
    model = stepping.start(twin, max_running_requests=1)
    weights, reloader = model.weights, Reloader(model.weights, model.meta_weights)
    before, tensors = [each.clone() for each in weights.in_memory()], Reference(twin).model.state_dict()
    assert tensors.keys() != weights.expected_names.keys()
    assert sorted(reloader.stage_tensors(tensors.items())) == sorted(weights.units(weights.expected_names))
    reloader.commit()
    assert all(map(torch.equal, before, weights.in_memory()))


@pytest.mark.parametrize("flags", [{}, {"quantization": "fp8"}])
def test_a_fused_checkpoint_takes_separate_experts(tmp_path, flags):
    old, new = (write(tmp_path, seed) for seed in (0, 1))
    assert_becomes(fused(old), dict(reversed(tensors_of(new).items())), fused(new), **flags)


@pytest.mark.parametrize("held", [tensors_of, in_memory])
def test_an_fp8_checkpoint_takes_bfloat16(tmp_path, held):
    old, new = (write(tmp_path, seed) for seed in (0, 1))
    tensors = held(new)
    for folder in (old, new):
        quantize_checkpoint(folder, "fp8", tight=True)
    assert_becomes(old, tensors, new)


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_fp8_with_scales_by_row_or_tensor_takes_bfloat16(tmp_path, strategy):
    def requantized(stored):
        for name in [name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale")]:
            weight, old_scale = tensors[name].float(), stored[f"{name}_scale"]
            scale = (weight.abs().amax(1, keepdim=True) if strategy == "channel" else weight.abs().max()) / E4M3_MAX
            stored |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale.view(old_scale.shape)}
        return tensors | {name: each for name, each in stored.items() if each.element_size() == 1 or "scale" in name}

    old, tensors = write(tmp_path, 0), tensors_of(write(tmp_path, 1))
    spellings.write_quantized(old, *spellings.of_schemes({"experts": f"fp8_{strategy}"}))
    assert_becomes(old, tensors, rewritten(old, tmp_path / "expected", requantized))


@pytest.mark.parametrize("held", [tensors_of, in_memory])
def test_experts_that_come_in_any_order_and_fill_several_stacks_reach_their_places(tmp_path, monkeypatch, held):
    for module in ("conversions", "reloader"):
        monkeypatch.setattr(f"trunkline.worker.checkpoints.{module}.STACKED_BYTES", 3 * 160 * 192 * 2)
    old, new = (write_checkpoint(tmp_path / str(i), "qwen3_moe", seed=i, **WIDTHS | {"num_experts": 8}) for i in (0, 1))
    tensors = [*held(new).items()]
    random.Random(0).shuffle(tensors)
    for folder in (old, new):
        quantize_checkpoint(folder, "fp8", tight=True)
    (engine, reloader), wanted = start(old), start(new)[0]._executor.weights.in_memory()
    for call in (tensors[:9], tensors[9:]):
        reloader.stage_tensors(call, is_borrowed=True)
        reloader.commit()
    for got, expected in zip(engine._executor.weights.in_memory(), wanted, strict=True):
        torch.testing.assert_close(got.float(), expected.float(), rtol=1e-6, atol=0)


def test_what_cannot_be_converted_is_refused(tmp_path):
    folder, gate_up, gate = write(tmp_path, 0), f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.1.gate_proj.weight"
    stack, matrix, up = in_memory(folder)[gate_up], tensors_of(folder)[gate], gate.replace("gate", "up")
    (_, separate), (_, stacked) = start(folder), start(fused(folder))
    for reloader, tensors, cause in [
        (separate, {gate_up: stack[:3]}, "has 3 experts"),
        (separate, {gate_up: stack.repeat(2, 1, 1)}, "has 8 experts"),
        (separate, {gate_up: stack.mT}, "has the shape"),
        (separate, {gate_up: stack.to(torch.float8_e4m3fn)}, "does not use"),
        (separate, {gate_up: stack, gate: matrix}, "given twice"),
        (stacked, {gate: matrix}, "in the same call"),
        (stacked, {gate: matrix, up: matrix[1:]}, "of one shape"),
        (stacked, {gate: matrix[1:], up: matrix[1:]}, "has the shape"),
        (stacked, {gate.replace(".1.", ".4."): matrix}, "does not use"),
    ]:
        with pytest.raises(StartupError, match=cause):
            reloader.stage_tensors(tensors.items())
        assert not reloader.is_staged
