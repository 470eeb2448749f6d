"""Functions for `ranks.on_ranks` that give CPUs the GPUs' all-to-alls.

Our kernels run in Triton's interpreter, on files that every rank maps. DeepEP is replaced by a stand-in.
"""

import contextlib
import dataclasses
import itertools
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.conformance import cold_then_cached
from tests.support.kernels import exact_rounding
from trunkline.common.settings import Settings
from trunkline.worker.parallel.all_to_all import selection, symmetric
from trunkline.worker.parallel.all_to_all.base import AllToAll, Routing
from trunkline.worker.parallel.all_to_all.deepep import deepep_all_to_all
from trunkline.worker.parallel.group import CommGroup


class StandInBuffer:
    """DeepEP 2.1's ElasticBuffer as its source describes it, over gloo. What it leaves unwritten is harmful here."""

    def __init__(self, group, *, num_max_tokens_per_rank, hidden, num_topk, num_gpu_timeout_secs):
        self._group, self._most = group, num_max_tokens_per_rank

    def _gathered(self, value):
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def dispatch(
        self, x, *, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank, async_with_compute_stream, do_cpu_sync
    ):
        parts, local = x if isinstance(x, tuple) else (x,), num_experts // self._group.size()
        assert len(topk_idx) <= num_max_tokens_per_rank <= self._most and topk_idx.dtype == torch.int64
        assert {*self._gathered(num_max_tokens_per_rank)} == {num_max_tokens_per_rank}
        assert all(each.is_contiguous() for each in (*parts, topk_idx, topk_weights))
        assert all(len({*row} - {-1}) == len(row) - row.count(-1) for row in topk_idx.tolist())
        sent = self._gathered([topk_idx, topk_weights, *(each.view(torch.uint8) for each in parts)])
        ids, *others = map(torch.cat, zip(*sent, strict=True))
        ids = torch.where(ids // local == self._group.rank(), ids % local, -1)
        sources = (ids >= 0).any(1).nonzero()[:, 0].flip(0)
        rows = len(sources) if do_cpu_sync else num_max_tokens_per_rank * self._group.size()
        ids, weights, *arrived = (
            torch.cat([each[sources], each.new_full((rows - len(sources), each.shape[1]), filler)])
            for each, filler in zip([ids, *others], [0, torch.nan, 255, 255], strict=False)
        )
        arrived = tuple(each.view(part.dtype) for each, part in zip(arrived, parts, strict=True))
        handle = SimpleNamespace(sources=sources, rows=rows, tokens=[len(each[0]) for each in sent])
        handle.psum_num_recv_tokens_per_scaleup_rank = torch.tensor([0, len(sources)], dtype=torch.int32)
        event = SimpleNamespace(current_stream_wait=lambda release_handle: None)
        return arrived if isinstance(x, tuple) else arrived[0], ids, weights, handle, event

    def combine(self, x, *, handle):
        assert len(x) == handle.rows
        totals = x.new_zeros(sum(handle.tokens), x.shape[1]).index_add_(0, handle.sources, x[: len(handle.sources)])
        dist.all_reduce(totals, group=self._group)
        return totals.split(handle.tokens)[self._group.rank()], None, None


@contextlib.contextmanager
def _as_on_gpus(folder, more=lambda found: {}):
    import triton.language as tl

    from tests.support.interpreter import skip_needless_work
    from trunkline.worker.kernels.fast import all_to_all
    from trunkline.worker.kernels.fast.runtime import peer_barrier

    skip_needless_work()
    numbers = itertools.count()

    def mapped_files(group, shape, dtype, device):
        paths = [f"{folder}/{number}-{rank}" for number in [next(numbers)] for rank in range(group.size)]
        own = torch.from_file(paths[group.rank], True, shape[0], dtype=dtype)
        dist.barrier(group.handle)
        return [
            own if path == paths[group.rank] else torch.from_file(path, True, shape[0], dtype=dtype) for path in paths
        ]

    def await_peers(signals, peer_signals, epoch, timeout_ns, ranks):
        """The interpreter cannot run the wait's PTX."""
        deadline = time.monotonic() + 60
        for rank in range(int(ranks)):
            while tl.load(peer_barrier.own_epoch(signals) + peer_barrier._REACHED + rank) < epoch:
                assert time.monotonic() < deadline
                time.sleep(0.001)

    def available(baseline, routings, *_):
        found = {"gloo": baseline, "symmetric": symmetric.symmetric_all_to_all(baseline, routings, 60)}
        found["deepep"] = deepep_all_to_all(baseline, routings, 60)
        return found | more(found)

    with (
        exact_rounding(),
        mock.patch.object(symmetric, "peer_buffers", mapped_files),
        mock.patch.object(all_to_all, "await_peers", await_peers),
        mock.patch.object(selection, "_available", available),
    ):
        sys.modules["deep_ep"] = SimpleNamespace(ElasticBuffer=StandInBuffer, topk_idx_t=torch.int64)
        yield


@dataclasses.dataclass
class Wrong(AllToAll):
    """On rank 1 alone, in steps beyond the graphs, it loses the last token or raises."""

    raises: bool = False

    def dispatch(self, routing, x, ids, weights, capacity):
        combine = super().dispatch(routing, x, ids, weights, capacity)

        def wrongly(run, out):
            combine(run, out)
            if self.group.rank == 1 and capacity > self.graph_capacity and routing.fp8_block:
                assert not self.raises
                out[-1] = 0

        return wrongly


def timed_candidates(seat, folder):
    """Those that passed the check, and those that were chosen."""
    cpu, timed = torch.device("cpu"), set()
    baseline = AllToAll(CommGroup(seat, [range(seat.layout.tp)], cpu, 60), 48, torch.float32, cpu, 11, 3)
    routings = [Routing(4 * seat.layout.tp, 2, may_repeat=True), Routing(2 * seat.layout.tp, 3, 16)]
    seconds = selection._seconds

    def wrong(found):
        return {name: Wrong(**vars(baseline), raises=name == "raising") for name in ("wrong", "raising")}

    def fastest_by_size(candidate, routing, capacity):
        timed.add(type(candidate).__name__)
        winner = "SymmetricAllToAll" if capacity <= 3 else "DeepEpAllToAll"
        return seconds(candidate, routing, capacity) + 1000 * (type(candidate).__name__ != winner)

    with _as_on_gpus(folder, wrong), mock.patch.object(selection, "_seconds", fastest_by_size):
        chosen = selection.select(baseline, routings, Settings(model_path="unused"))
    return timed, {most: name for most, (name, _) in chosen.items()}


def answers_with(seat, folder, name, model, flags):
    with _as_on_gpus(folder), mock.patch.object(selection, "_agrees", lambda *_: True):
        return cold_then_cached(seat, [(model, flags | {"kernels": f'{{"all_to_all": "{name}"}}'})])
