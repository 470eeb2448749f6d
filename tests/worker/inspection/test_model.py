import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import pipelines
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.ranks import on_ranks
from trunkline.cli.check.gpus import planned_devices
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.engine.startup import allocate_cache
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.inspection.model import inspect_model
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.quantization.base import StoredMatrix


def planned(name, gpus, search=False, overrides=None, **flags):
    settings = Settings(json_model_override_args=json.dumps(overrides or {}), **flags)
    return inspect_model(settings, CONFIGS / name, None, planned_devices(gpus, {}, settings.tp_size), search)


def test_the_sizes_are_those_of_a_real_start(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe")
    settings = Settings(model_path=str(folder), device="cpu", dtype="float32", kv_cache_memory_bytes=3_000_000)
    report = inspect_model(settings, folder, list_tensors(folder), None, False)
    cache = allocate_cache(model := LoadedModel(settings))
    assert report.problems == [] and report.given.weight_bytes == model.metadata.weight_bytes
    assert (report.given.cache_tokens, report.given.cache_bytes) == (cache.token_capacity, cache.device_bytes)


def test_redundant_experts_take_memory_and_leave_only_layouts_that_can_rebalance():
    flags = {"tp_size": 4, "ep_size": 4, "overrides": {"num_hidden_layers": 2}}
    plain = planned("Qwen3-30B-A3B-FP8", "4xH200", **flags)
    report = planned("Qwen3-30B-A3B-FP8", "4xH200", True, enable_eplb=True, ep_num_redundant_experts=32, **flags)
    assert report.given.weight_bytes - plain.given.weight_bytes == plain.given.expert_bytes * 32 / 128
    assert {size.ep for size in report.layouts} == {2, 4}


def test_a_pipelines_sizes_are_those_of_its_largest_stage(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=3)
    flags = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 3_000_000, "pp_size": 2}
    settings = Settings(model_path=str(folder), **flags)
    given = inspect_model(settings, folder, list_tensors(folder), None, False).given
    weights, caches, tokens = zip(*on_ranks(ParallelLayout(pp=2), pipelines.sizes, settings), strict=True)
    assert sum(weights) == LoadedModel(dataclasses.replace(settings, pp_size=1)).metadata.weight_bytes
    assert given.weight_bytes == pytest.approx(max(weights), rel=0.01)  # It counts all norms in the last stage.
    assert {given.cache_tokens} == set(tokens) and given.cache_bytes == max(caches) == 2 * min(caches)


def test_every_tensor_that_does_not_fit_is_named(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.self_attn.q_norm.weight"], tensors["model.layers.1.self_attn.q_norm.weight"]
    tensors["model.stray"] = torch.zeros(1)
    tensors["model.norm.weight"] = torch.zeros(3)
    name = "model.layers.1.self_attn.o_proj.weight"
    tensors[name] = tensors[name].to(torch.int8)
    save_file(tensors, folder / "model.safetensors")
    missing, unused, *others = inspect_model(Settings(device="cpu"), folder, list_tensors(folder), None, False).problems
    assert missing.endswith("lacks the tensor model.layers.0.self_attn.q_norm.weight (and 1 more like it)")
    assert "does not use, the tensor model.stray" in unused
    dtype, shape = sorted(others)
    assert dtype.startswith(f"{name} is stored as torch.int8") and shape.startswith(
        "model.norm.weight has the shape (3,)"
    )


def test_deepseek_v3_needs_more_than_four_h200s():
    report = planned("DeepSeek-V3", "4xH200", search=True, tp_size=4)
    assert "the weights need 169." in report.problems[0] and report.layout_gpus == 8
    by_layout = {(rank.tp, rank.ep, rank.attn_dp): rank for rank in report.layouts if rank.pp == 1}
    assert {rank.tp * rank.pp for rank in report.layouts} == {8}
    assert {tp for tp, _, _ in by_layout} == {8}
    rank = by_layout[8, 8, 1]  # Every rank holds the whole latent cache: 61 layers of 576 values.
    assert rank.cache_bytes == (rank.cache_tokens + 16) * 61 * 576 * 2 and rank.cache_scale == 1
    assert rank.expert_bytes == pytest.approx(58 * 32 * 3 * 7168 * 2048, rel=1e-3)


def test_a_layout_that_is_sized_from_another_equals_its_own_build():
    small = {"num_hidden_layers": 2}
    layouts = planned("Qwen3-30B-A3B", "8xH100", search=True, overrides=small).layouts
    for rank in layouts[::5]:
        sizes = {"tp_size": rank.tp, "ep_size": rank.ep, "attn_dp_size": rank.attn_dp, "pp_size": rank.pp}
        own = planned("Qwen3-30B-A3B", "H100", overrides=small, **sizes)
        assert rank.weight_bytes == own.given.weight_bytes
        assert rank.cache_scale == 1 / min(rank.tp // rank.attn_dp, 4)  # It has four KV heads.
    assert len(layouts) == 30 + 14  # Without and with two stages.


def test_the_planned_gpu_decides_the_defaults():
    ampere, hopper = (
        planned("Qwen3-30B-A3B-NVFP4", gpu, overrides={"num_hidden_layers": 1}) for gpu in ("A100", "H100")
    )
    assert (ampere.given.cache_scale, hopper.given.cache_scale) == (1, 0.5)  # The checkpoint asks for an FP8 cache.


def test_flags_that_do_not_fit_the_model_are_all_named():
    flags = {"tp_size": 3, "speculative_algorithm": "NEXTN", "enable_return_routed_experts": True}
    report = planned("Qwen3-0.6B", "2xH100", search=True, **flags)
    words = ["Too few GPUs", "no MTP head", "--enable-return-routed-experts", "cannot be divided"]
    assert all(word in problem for word, problem in zip(words, report.problems, strict=True))
    assert report.given is None and [(rank.tp, rank.pp) for rank in report.layouts] == [(1, 1), (1, 2), (2, 1)]


def test_replicas_that_do_not_fit_point_to_expert_parallelism():
    report = planned("DeepSeek-V3", "8xH100", overrides={"num_hidden_layers": 11}, dp_size=8)
    assert "--enable-expert-parallel divides its experts" in report.problems[0]


def test_an_unknown_family_is_refused():
    with pytest.raises(StartupError, match="'mamba' are not supported"):
        planned("Qwen3-0.6B", "H100", overrides={"model_type": "mamba"})


def test_a_table_in_host_memory_is_counted_apart():
    report = planned("Qwen3.8-Flash-Next", "1xH200", overrides={"num_hidden_layers": 2})
    assert report.host_table_bytes == 320_001_536 * 160 * 2 and report.given.weight_bytes < 15e9


def test_only_the_build_that_checks_the_tensors_lists_them(tmp_path, monkeypatch):
    """A large model has 100,000 matrices, and listing them is most of a build."""
    folder, listing = write_checkpoint(tmp_path, "qwen3_moe"), set()
    read = StoredMatrix.read
    monkeypatch.setattr(StoredMatrix, "read", lambda own, *rest: listing.add(own.weights) or read(own, *rest))
    for stored, builds in ((None, 0), (list_tensors(folder), 1)):
        report = inspect_model(Settings(), folder, stored, planned_devices("2xH200", {}, 1), True)
        assert report.problems == [] and {rank.tp for rank in report.layouts} == {1, 2} and len(listing) == builds
