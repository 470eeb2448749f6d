"""Finding shared prefixes, and dividing them into jobs, against a page-by-page comparison."""

import random

import pytest
import torch

from tests.support.conformance import assert_answers_agree
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.kernels import fast_kernel
from tests.support.reference import Reference
from trunkline.worker.execution.shared_prefixes import PrefixFinder
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs, PrefixTiling
from trunkline.worker.kernels.table import KernelTable
from trunkline.worker.step import PageWrite, StepPlan

PAGE, POOL = 16, 1
TILING = PrefixTiling(tile_rows=16, block=128, programs=33, token_bytes=2048, reread_cost=0.58)


def pages(first, tokens):
    return list(range(first, first + tokens // PAGE))


def started(tables, finder=None):
    finder = finder or PrefixFinder(TILING, POOL, PAGE)
    finder.follow(StepPlan(page_writes=[PageWrite(POOL, slot, 0, table) for slot, table in tables.items()]))
    finder.follow(StepPlan(decode_slots=list(tables)))
    return finder


def found(finder):
    return sorted((sorted(rows), start, end) for rows, _, start, end in finder.prefixes)


def test_a_tree_gives_its_root_and_its_branches():
    root = pages(1, 4096)
    stems = [root + pages(1000, 2048), root + pages(2000, 8192)]
    finder = started({slot: [*stems[slot % 2], 9000 + slot] for slot in range(12)} | {12: pages(5000, 8192)})
    evens, odds = [*range(0, 12, 2)], [*range(1, 12, 2)]
    assert found(finder) == [([*range(12)], 0, 4096), (evens, 4096, 6144), (odds, 4096, 12288)]


def test_a_short_root_is_left_to_its_branches():
    stems = [pages(1, 16) + pages(first, 8192) for first in (1000, 2000)]
    finder = started({slot: [*stems[slot // 8], 9000 + slot] for slot in range(16)})
    assert found(finder) == [([*range(8)], 0, 8208), ([*range(8, 16)], 0, 8208)]


@pytest.mark.parametrize(("sequences", "tokens"), [(1, 32000), (2, 32000), (8, 1024), (200, 256)])
def test_a_small_saving_is_not_taken(sequences, tokens):
    assert not started({slot: [*pages(1, tokens), 9000 + slot] for slot in range(sequences)}).prefixes


def test_steady_decoding_searches_nothing_and_a_reused_slot_forgets_its_pages():
    tables = {slot: [*pages(1, 8192), 9000 + slot] for slot in range(8)}
    finder = started(tables)
    before = finder.prefixes
    writes = [PageWrite(POOL, 3, 513, [9100]), PageWrite(0, 4, 0, [7])]
    finder.follow(StepPlan(page_writes=writes, decode_slots=list(tables)))
    assert finder.prefixes is before
    started(tables | {0: [*pages(1, 2048), 9200]}, finder)
    assert found(finder) == [([*range(8)], 0, 2048), ([*range(1, 8)], 2048, 8192)]


@pytest.mark.parametrize("seed", range(25))
def test_jobs_and_tails_read_each_of_a_decodes_pages_once(seed):
    rng, stems, fresh = random.Random(seed), [[]], iter(range(1, 10**9, 1000))
    for _ in range(rng.choice([1, 4, 30])):
        stems.append(rng.choice(stems[-3:]) + pages(next(fresh), rng.choice([16, 144, 1000, 5000])))
    slots = rng.sample(range(256), rng.choice([2, 20, 256]))
    tables = {slot: rng.choice(stems) + pages(next(fresh), rng.choice([16, 300])) for slot in slots}
    jobs = PrefixJobs(TILING, len(slots), torch.device("cpu"))
    jobs.write(started(tables).prefixes)

    partials, members, bounds = {}, jobs.members.tolist(), jobs.bounds.tolist()
    assert bounds == sorted(bounds) and bounds[0] == 0
    for slot, start, end, first, count in jobs.jobs[: bounds[-1]].tolist():
        assert start < end and start % PAGE == end % PAGE == 0 and 0 < count <= TILING.tile_rows
        for row, partial in members[first : first + count]:
            assert partial not in partials and partial < TILING.max_partials(len(slots))
            partials[partial] = start, row, tables[slot][start // PAGE : end // PAGE]
    for row, (tail, first, count) in enumerate(jobs.tails.tolist()):
        own, table = sorted(partials.pop(first + index) for index in range(count)), tables[slots[row]]
        assert all(owner == row for _, owner, _ in own) and tail // PAGE < len(table)
        assert [page for *_, part in own for page in part] == table[: tail // PAGE]
    assert not partials


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
def test_an_engine_that_shares_prefixes_matches_transformers(monkeypatch, tmp_path):
    """Triton's interpreter runs decode attention. gpt-oss has sinks, and layers with a window, which share nothing."""
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("the interpreter is for machines without a GPU")
    pick, write, written = KernelTable._pick, PrefixJobs.write, []

    def pick_triton(table, op):
        return ("triton", fast_kernel(op, "triton")) if op.name == "decode_attention" else pick(table, op)

    monkeypatch.setattr(KernelTable, "_pick", pick_triton)
    monkeypatch.setattr(PrefixTiling, "saved_bytes", lambda *_: 1 << 40)
    monkeypatch.setattr(PrefixJobs, "write", lambda jobs, prefixes: (written.append(prefixes), write(jobs, prefixes)))
    (published, wide), rng = SMALL["gpt_oss"].write(tmp_path), random.Random(0)
    root, branch, *tails = (rng.choices(range(3, 259), k=length) for length in (130, 80, 1, 20, 5, 40))
    prompts = [root + branch + tails[0], root + tails[1], root + branch + tails[2], tails[3]]
    answers = Engine(published, chunked_prefill_size=215).generate(prompts, 4, preempt_every=4)
    assert any(written)
    assert_answers_agree(Reference(wide), answers)
