"""Qwen3.8-Flash-Next's table: one copy in host memory, which no update changes."""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import EOS_TOKEN_ID
from tests.support.conformance import assert_answers_agree
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from tests.support.speculation import FLAGS
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker import memory_limits
from trunkline.worker.checkpoints.host_table import HostTable
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.layout import ParallelLayout

EMBEDDING = "model.language_model.layers.1.ple.ple_embedding"
PART = f"{EMBEDDING}.ngram_embedding.shard_10.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return SMALL["qwen4_exp"].write(tmp_path_factory.mktemp("qwen4_exp"))[0]


def changed(folder, target, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, shutil.copytree(folder, target) / "model.safetensors", metadata={"format": "pt"})
    return target


def table_of(folder):
    table = HostTable((4, 3), list_tensors(folder), torch.float32)
    table.load(torch.device("cpu"))
    return table


def mapped_file(table):
    """The inode behind its memory."""
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return next(line[4] for line in lines if int(line[0].partition("-")[0], 16) == table.rows.data_ptr())


def load_together(seat, folder):
    table = table_of(folder)
    torch.distributed.barrier()  # Each still holds it when the other loads.
    return mapped_file(table), table.rows.tolist()


@pytest.mark.slow
def test_processes_share_one_copy(tmp_path):
    save_file({"rows": (rows := torch.randn(4, 3))}, tmp_path / "model.safetensors")
    first, second = on_ranks(ParallelLayout(tp=2), load_together, tmp_path)
    assert first == second and first[1] == rows.tolist()


def test_a_rewritten_file_gets_a_copy_of_its_own_and_the_last_user_frees_each(tmp_path):
    gc.collect()
    tables, descriptors = [], len(os.listdir("/proc/self/fd"))
    for value in (1.0, 2.0):
        save_file({"rows": torch.full((4, 3), value)}, tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "model.safetensors")
        tables.append(table_of(tmp_path))
    assert [table.rows.unique().tolist() for table in tables] == [[1.0], [2.0]]
    del tables
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_an_fp8_table_and_ngrams_that_end_at_eos_match_transformers(folder, tmp_path):
    def quantize(tensors, keeps_codes):
        for name in [name for name in tensors if ".shard_" in name]:
            codes = (4 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name] = codes if keeps_codes else codes.float() * 0.375
        tensors |= (
            {f"{EMBEDDING}.ngram_embedding.weight_scale": torch.tensor([0.375]).bfloat16()} if keeps_codes else {}
        )

    engine = Engine(changed(folder, tmp_path / "fp8", lambda tensors: quantize(tensors, True)), **FLAGS)
    reference = Reference(changed(folder, tmp_path / "wide", lambda tensors: quantize(tensors, False)))
    prompt = np.random.default_rng(0).choice([EOS_TOKEN_ID, 7, 258], 90).tolist()
    assert_answers_agree(reference, engine.generate([prompt], 3, score_prompts=True))
    assert [table.rows.dtype for table in engine._executor.weights.host_tables] == [torch.float8_e4m3fn]


def test_an_update_may_repeat_the_table_but_not_change_it(folder, tmp_path):
    executor = Engine(folder, **FLAGS)._executor
    reloader, part = Reloader(executor.weights, executor.meta_weights), load_file(folder / "model.safetensors")[PART]
    same = changed(folder, tmp_path / "same", lambda tensors: tensors["lm_head.weight"].neg_())
    other = changed(folder, tmp_path / "other", lambda tensors: tensors[PART][-1, -1].add_(1))
    assert PART in reloader.stage_checkpoint(list_tensors(same))
    assert reloader.stage_tensors([(PART, part)]) == [PART]
    with pytest.raises(StartupError, match=r"shard_10\.weight has new values"):
        reloader.stage_checkpoint(list_tensors(other))
    with pytest.raises(StartupError, match=r"shard_10\.weight has new values"):
        reloader.stage_tensors([(PART, -part)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(PART), "shard_9.weight has 700 rows, but the config implies 768"),
        (lambda tensors: tensors.update({PART: tensors[PART].char()}), "shard_10.weight is stored as torch.int8"),
        (lambda tensors: tensors[f"{EMBEDDING}.ngram_heads_offsets"].add_(1), "ngram_heads_offsets differs"),
    ],
)
def test_a_damaged_table_is_refused_by_name(folder, tmp_path, change, message):
    with pytest.raises(StartupError, match=message):
        Engine(changed(folder, tmp_path / "damaged", change), **FLAGS)


def test_a_table_larger_than_the_containers_memory_is_refused(monkeypatch):
    """Otherwise the kernel would kill the worker while it fills the table."""
    monkeypatch.setattr(memory_limits, "cgroup_limits", lambda: [memory_limits.MemoryLimit(1000, 1000)])
    with pytest.raises(StartupError, match="Too little host memory"):
        HostTable((100, 7), {}, torch.float32).load(torch.device("cpu"))
