"""Runs a function on several ranks, each in a process. The processes are forked from one that has torch loaded."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from tests.support import stepping
from trunkline.worker.layout import RankInfo

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


def on_ranks(layout, function, *arguments):
    """What `function(seat, *arguments)` returned on each rank. It must be importable from tests/support."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(layout.ranks, _CONTEXT, max_tasks_per_child=1) as pool,
    ):
        seats = [RankInfo.at(layout, rank) for rank in range(layout.ranks)]
        return [run.result() for run in [pool.submit(_rank, seat, folder, function, *arguments) for seat in seats]]


def _rank(seat, folder, function, *arguments):
    timeout = timedelta(seconds=500)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, seat.layout.ranks, seat.world_rank)
    try:
        return function(seat, *arguments)
    finally:
        dist.destroy_process_group()


def generate(seat, folder, prompt, count, settings):
    """As `stepping.generate`. Every attention group gets the same request."""
    layout = seat.layout
    executor = stepping.start(folder, seat=seat, tp_size=layout.tp, max_running_requests=2 * layout.attn_dp, **settings)
    return stepping.generate(executor, prompt, count, groups=layout.attn_dp)


def generate_with_each(seat, folders, *arguments):
    return [generate(seat, folder, *arguments) for folder in folders]


def collective_inputs(seat, folder, settings):
    """For each all-reduce of a step: did the last kernel before it write the very memory that the peers have mapped?"""
    import torch
    import torch.distributed._symmetric_memory as symmetric_memory
    from torch.utils._python_dispatch import TorchDispatchMode

    from trunkline.worker.kernels.fast.all_reduce import SymmetricAllReduce
    from trunkline.worker.kernels.fast.gemm.hopper import HopperExperts, HopperLinear
    from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
    from trunkline.worker.kernels.fast.norm_activation import TritonGatedAdd

    executor, written, findings = stepping.start(folder, seat=seat, tp_size=2, gpu_id_step=0, **settings), [], []

    communicator = executor._communicator
    mapped = symmetric_memory.rendezvous(communicator.output(1).values._base, communicator._attention.handle)

    symmetric = mapped.get_buffer(seat.rank, (1,), torch.bfloat16).data_ptr()

    def note_output(kind):
        call = kind.__call__
        kind.__call__ = lambda self, *arguments: (call(self, *arguments), written.append(arguments[-1].data_ptr()))[0]

    class NoteTorchWrites(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op is torch.ops.aten.copy_.default:
                written.append("a copy")
            elif isinstance(result, torch.Tensor) and op._schema.is_mutable:
                written.append(result.data_ptr())
            return result

    def reduce(self, *arguments, **options):
        findings.append(written[-1] == symmetric)
        all_reduce(self, *arguments, **options)

    for kind in (TritonLinear, HopperLinear, HopperExperts, TritonGatedAdd):
        note_output(kind)
    all_reduce, SymmetricAllReduce.__call__ = SymmetricAllReduce.__call__, reduce
    with NoteTorchWrites():
        stepping.generate(executor, list(range(20)), 2)
    return findings
