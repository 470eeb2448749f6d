"""CUDA graphs on a CPU: a capture records torch's calls, and a replay repeats them on the same tensors.

As on a GPU, a replay runs none of the model's Python, so it sees only what was written to static buffers. A capture
fails if it reads a value on the host. An op or a collective is recorded whole, since it stands for a GPU's kernel.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from trunkline.worker.execution import graphs
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.kernels.ops.base import Op
from trunkline.worker.kernels.table import KernelTable
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.group import CommGroup

_KERNEL_METHODS = ("__call__", "plan", "store", "commit", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_KERNEL_METHODS += ("sort_pairs", "updated")
_NEED_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal")


class RecordedGraph(TorchDispatchMode):
    capturing, replays = None, 0

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and each rank would take seconds to import Dynamo.

    def capture_begin(self, pool, error_mode):
        RecordedGraph.capturing = self.__enter__()

    def capture_end(self):
        RecordedGraph.capturing = self.__exit__(None, None, None)

    def replay(self):
        RecordedGraph.replays += 1
        for call, result in self.calls:
            _overwrite(result, call())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, call = op.overloadpacket.__name__, functools.partial(op, *args, **kwargs or {})
        assert name not in _NEED_THE_HOST, f"{op} waits for the device"
        assert name != "lift_fresh" or not args[0].dim(), "a graph would hold a tensor of the host"
        if name in ("index", "index_put_"):
            assert all(each is None or each.dtype != torch.bool for each in args[1]), "a mask's size needs the host"
        if op.is_view:
            return call()
        self.calls.append((call, result := call()))
        return result


def _overwrite(old, new):
    if isinstance(old, torch.Tensor):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)
    elif isinstance(old, list):  # A reference op's plan, whose length varies.
        old[:] = new
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            _overwrite(*pair)
    else:
        assert old == new


def _recorded_whole(method):
    def record(*arguments, **options):
        call, graph = functools.partial(method, *arguments, **options), RecordedGraph.capturing
        if not graph:
            return call()
        with _disable_current_modes(), mock.patch.object(RecordedGraph, "capturing", None):
            graph.calls.append((call, result := call()))
        return result

    return record


def _with_subclasses(kind):
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def in_graphs(seat, function, *arguments):
    """For `on_ranks`: `function`, while each model that it loads measures its largest step and captures graphs."""
    allocate, open_collectives = LoadedModel.allocate, Communicator.open

    def allocate_and_capture(model, pools):
        model._largest_step_bytes()
        allocate(model, pools)
        model._mixed_sizes = graphs.mixed_sizes(model._limits, seat.layout.all_to_all)
        with contextlib.ExitStack() as stack:
            for kind in (*_with_subclasses(Op), CommGroup):
                for name in vars(kind).keys() & _KERNEL_METHODS:
                    stack.enter_context(mock.patch.object(kind, name, _recorded_whole(vars(kind)[name])))
            model._capture_graphs()

    def open_for_graphs(communicator, settings, norm, tokens, graph_tokens, logits):
        open_collectives(communicator, settings, norm, tokens, tokens, logits)

    unused = "graph_pool_handle", "Stream", "stream", "synchronize", "reset_peak_memory_stats"
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, **{name: mock.MagicMock() for name in unused}),
        mock.patch.object(KernelTable, "graph_safe", True),
        mock.patch.object(LoadedModel, "allocate", allocate_and_capture),
        mock.patch.object(Communicator, "open", open_for_graphs),
    ):
        result = function(seat, *arguments)
    assert RecordedGraph.replays
    return result
