"""A model whose weights were written over equals one that started with them, and has not moved."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import gpt_oss, spellings, stepping
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.engines import Engine
from tests.support.meta_weights import meta_weights
from tests.support.quantize import quantize_checkpoint
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.rounded_cache import store_scales
from tests.support.updates import PREFIX, in_memory, rewritten, tensors_of, upside_down
from trunkline.common.errors import FinalStartupError, StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.layout import ParallelLayout, RankInfo

WIDTHS = {"hidden_size": 160, "head_dim": 96, "moe_intermediate_size": 192, "num_experts": 4, "num_hidden_layers": 2}


def moe(folder, kind=None):
    write_checkpoint(folder, "qwen3_moe", **WIDTHS)
    if kind:
        quantize_checkpoint(folder, kind)
    return folder


MODELS = {
    "fp8": (lambda folder: moe(folder, "fp8"), {}),
    "nvfp4": (lambda folder: moe(folder, "nvfp4"), {}),
    "fp8 while loading": (moe, {"quantization": "fp8"}),
    "stacked": (lambda folder: write_checkpoint(folder, "granitemoe"), {}),
    "mxfp4": (lambda folder: gpt_oss.write_gpt_oss(folder, layers=2, **gpt_oss.TINY)[0], {}),
    "hybrid": (lambda folder: write_hybrid(folder, NEXT), {}),
    "v32": (lambda folder: write_deepseek(folder, "v32")[0], {}),
    "v4": (lambda folder: write_deepseek(folder, "v4")[0], {}),
}


def reloader_of(executor):
    return Reloader(executor.weights, executor.meta_weights)


def addresses(executor):
    fields = (field for packing in executor.weights.packings for matrix in packing.packed for field in matrix)
    return [field.data_ptr() for field in fields if field is not None]


def logprobs(engine):
    return engine.generate([PREFIX[:20]], 2, score_prompts=True)[0].logprobs


@pytest.mark.parametrize("model", MODELS)
def test_each_format_is_written_in_place(tmp_path, model):
    write, flags = MODELS[model]
    (tmp_path / "first").mkdir()
    first = write(tmp_path / "first")
    second = rewritten(first, tmp_path / "second", upside_down)
    engine, fresh = (Engine(folder, disable_radix_cache=True, **flags) for folder in (first, second))
    before, places, reloader = logprobs(engine), addresses(engine._executor), reloader_of(engine._executor)
    reloader.stage_checkpoint(list_tensors(second))
    assert logprobs(engine) == before != logprobs(fresh)
    reloader.commit()
    assert logprobs(engine) == logprobs(fresh) and addresses(engine._executor) == places
    reloader.stage_tensors(tensors_of(first).items())
    reloader.commit()
    assert logprobs(engine) == before


@pytest.mark.parametrize("in_place", [True, False])
def test_a_kernel_that_repacks_takes_a_layer_once_it_is_whole(tmp_path, monkeypatch, in_place):
    """The kernel here keeps the experts in reverse order. Fast ones repack in both of these ways."""

    def repack(self, *matrices):
        change = (lambda x: x.copy_(x.flip(0))) if in_place else (lambda x: x.flip(0))
        return tuple(matrix.map(change) for matrix in matrices)

    def run(self, x, ids, weights, first, *rest):
        plain(self, x, self.experts - 1 - ids, weights, first, *rest)

    first, plain = moe(tmp_path / "first"), Experts.__call__
    second = rewritten(first, tmp_path / "second", upside_down)
    expected = logprobs(Engine(second))
    monkeypatch.setattr(Experts, "repack", repack)
    monkeypatch.setattr(Experts, "__call__", run)
    engine = Engine(first, disable_radix_cache=True)
    places, reloader, tensors = addresses(engine._executor), reloader_of(engine._executor), tensors_of(second)
    late = "model.layers.0.mlp.experts.2.up_proj.weight"
    reloader.stage_tensors((name, tensor) for name, tensor in tensors.items() if name != late)
    assert reloader.commit() == late
    reloader.stage_tensors([(late, tensors[late])])
    assert reloader.commit() == "" and addresses(engine._executor) == places
    np.testing.assert_allclose(logprobs(engine), expected, atol=1e-4)
    [packing] = (each for each in engine._executor.weights.packings if each.is_repacked)
    assert (packing._loaded[0].values.untyped_storage().nbytes() > 0) == in_place


def test_values_that_cannot_be_taken_are_refused_while_staging(tmp_path):
    scaled = store_scales(write_checkpoint(tmp_path / "scaled", "qwen3", num_hidden_layers=1), 0.5, 0.25)
    reloader = reloader_of(stepping.start(scaled, max_running_requests=1, kv_cache_dtype="fp8_e4m3"))
    reloader.stage_checkpoint(list_tensors(scaled))
    with pytest.raises(StartupError, match=r"k_scale is 2\.0, but it is fixed at 0\.5"):
        reloader.stage_tensors([("model.layers.0.self_attn.k_proj.k_scale", torch.tensor(2.0))])

    hashed, _ = write_deepseek(tmp_path / "hashed", "v4")
    name, table = next(item for item in tensors_of(hashed).items() if "tid2eid" in item[0])
    with pytest.raises(StartupError, match="lists experts other than"):
        reloader_of(Engine(hashed)._executor).stage_tensors([(name, table + 1000)])


def test_a_released_cache_holds_no_memory(tmp_path):
    engine = Engine(write_hybrid(tmp_path, NEXT), enable_memory_saver=True, disable_radix_cache=True)
    before, saver, cache = logprobs(engine), engine._executor.memory_saver, engine._executor.cache
    saver.set_released({"weights", "kv_cache"}, cache)
    assert not any(entry.pages.untyped_storage().nbytes() for entry in cache.state.values())
    saver.set_released(set(), cache)
    assert logprobs(engine) == before


@pytest.mark.parametrize("source", ["disk", "tensors"])
def test_an_update_may_lack_the_mtp_head_or_have_one_that_does_not_fit(tmp_path, source):
    def update(engine, change, **options):
        """Returns what was staged."""
        folder = rewritten(second, tmp_path / "update", change)
        weights = (executor := engine._executor).weights
        reloader = Reloader(weights, executor.meta_weights, **options)
        if source == "disk":
            units = reloader.stage_checkpoint(list_tensors(folder))
        else:
            units = reloader.stage_tensors(tensors_of(folder).items())
        assert reloader.commit() == "" and sorted(units) == sorted(weights.units(weights.expected_names))
        assert logprobs(engine) == pytest.approx(wanted, abs=1e-4)
        return sorted(units)

    def drafts(engine):
        """The head's output for a first draft."""
        head = engine._executor._model.embed_head
        with mock.patch.object(head, "draft_logits", wraps=head.draft_logits) as spy:
            engine.generate([PREFIX[:20]], 4)
        return spy.call_args_list[0].args[0]

    def headless(tensors):
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}

    def misshapen(tensors):
        return tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"][1:]}

    first = write_hybrid(tmp_path / "first", NEXT)
    second = rewritten(first, tmp_path / "second", upside_down)
    flags = {"disable_radix_cache": True, "max_total_tokens": 256, "max_running_requests": 1}
    plain, (drafting, fresh) = (
        Engine(first, **flags),
        (Engine(folder, speculative_algorithm="AUTO", **flags) for folder in (first, second)),
    )
    wanted, new_head = logprobs(fresh), drafts(fresh)
    assert update(drafting, headless) == update(plain, dict)
    old_head = drafts(drafting)
    with pytest.raises(StartupError, match=r"mtp\.fc\.weight has the shape"):
        update(drafting, misshapen)
    update(drafting, misshapen, head_is_optional=True)
    assert torch.equal(drafts(drafting), old_head) and not torch.equal(old_head, new_head)
    assert update(drafting, dict) == update(plain, headless)
    assert torch.equal(drafts(drafting), new_head)


def with_scattered_head(folder, device):
    """The head's names have only their first letter in common, and the model's own name has it too."""
    weights = Weights(list_tensors(folder), torch.float32, torch.device(device))
    own = weights.parameter("model.norm", 2)
    with weights.declaring_draft_head():
        head = [weights.parameter(name, 2) for name in ("mtp.norm", "model.norm.mtp")]
    return weights, [own, *head]


def test_only_the_heads_own_tensors_are_optional(tmp_path):
    ones = {name: torch.ones(2) for name in ("model.norm", "mtp.norm", "model.norm.mtp")}
    save_file(ones, tmp_path / "model.safetensors")
    (weights, tensors), (meta, _) = (with_scattered_head(tmp_path, device) for device in ("cpu", "meta"))
    weights.load()
    reloader = Reloader(weights, meta, head_is_optional=True)
    update = {"model.norm": torch.zeros(2), "mtp.norm": torch.zeros(2), "model.norm.mtp": torch.zeros(3)}
    assert reloader.stage_tensors(update.items()) == ["model.norm"]
    reloader.commit()
    assert [tensor.tolist() for tensor in tensors] == [[0, 0], [1, 1], [1, 1]]
    for wrong in (torch.zeros(3), torch.zeros(2, dtype=torch.int8)):
        with pytest.raises(StartupError, match=r"model\.norm (has the shape|is stored as)"):
            reloader.stage_tensors([("model.norm", wrong)])


@pytest.mark.parametrize(("damaged", "is_final"), [("model.norm", True), ("mtp.norm", False)])
def test_a_failed_load_tells_whether_leaving_out_the_head_could_help(tmp_path, damaged, is_final):
    ones = {name: torch.ones(2) for name in ("model.norm", "mtp.norm", "model.norm.mtp")}
    save_file(ones | {damaged: torch.ones(2, dtype=torch.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"^{damaged} is stored as") as caught:
        with_scattered_head(tmp_path, "cpu")[0].load()
    assert isinstance(caught.value, FinalStartupError) == is_final


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["plain", "online", "stacked", *spellings.SCHEMES])
def test_stacks_of_sent_experts_give_each_rank_the_bytes_of_a_start(tmp_path, monkeypatch, scheme):
    def written(seed):
        sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 320, "num_experts": 8}
        folder = write_checkpoint(tmp_path / str(seed), "qwen3_moe", seed=seed, **sizes)
        if scheme in spellings.SCHEMES:
            spellings.write_quantized(folder, *spellings.of_schemes({"experts": scheme}))
        return rewritten(folder, tmp_path / f"stacked{seed}", lambda _: in_memory(folder)) if is_stacked else folder

    def built(folder, seat, device):
        weights = Weights(list_tensors(folder), torch.bfloat16, torch.device(device))
        return meta_weights(folder, seat, "fp8" if scheme == "online" else None, weights=weights)

    def expert_bytes(weights):
        matrices = (matrix for packing in weights.packings for matrix in packing.packed if matrix.values.ndim == 3)
        return [each.flatten().view(torch.uint8) for matrix in matrices for each in matrix if each is not None]

    monkeypatch.setattr("trunkline.worker.checkpoints.reloader.STACKED_BYTES", 40_000)
    is_stacked = scheme == "stacked"
    old, new = written(0), written(1)
    tensors = [*tensors_of(new).items()]
    random.Random(0).shuffle(tensors)
    layouts = [ParallelLayout(tp=2), ParallelLayout(tp=4, ep=2), ParallelLayout(tp=4, ep=4)]
    layouts += [ParallelLayout(tp=4)] * (scheme in ("plain", "online", "fp8_block", "nvfp4"))  # Of 80 channels each.
    for seat in (RankInfo(layout, rank=rank) for layout in layouts for rank in (0, layout.tp - 1)):
        weights, wanted = built(old, seat, "cpu"), built(new, seat, "cpu")
        for each in (weights, wanted):
            each.load()
        assert not all(map(torch.equal, expert_bytes(weights), expert_bytes(wanted)))
        reloader = Reloader(weights, built(old, seat, "meta"))
        for call in (tensors[:7], tensors[7:]):
            reloader.stage_tensors(call, is_borrowed=True)
            reloader.commit()
        assert all(map(torch.equal, expert_bytes(weights), expert_bytes(wanted))), seat
