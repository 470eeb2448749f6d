"""The all-to-all of the DeepEP library, version 2, which also works across nodes."""

import importlib
import importlib.util
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, NO_EXPERT
from trunkline.worker.parallel.all_to_all.base import AllToAll, Combine, Routing, RunExperts, padded
from trunkline.worker.parallel.symmetric import on_all_ranks

_HIDDEN_MULTIPLE = 256


@dataclass
class DeepEpAllToAll(AllToAll):
    buffer: Any  # deep_ep.ElasticBuffer
    id_dtype: torch.dtype

    def dispatch(self, routing: Routing, x: Tensor, ids: Tensor, weights: Tensor, capacity: int) -> Combine:
        # Without a wait for the GPU, it returns as many rows as could arrive. It compiles kernels for each such limit.
        may_wait, tokens = capacity > self.graph_capacity, len(x)
        limit = self.max_capacity if may_wait else min(1 << (capacity - 1).bit_length(), self.graph_capacity)
        if routing.may_repeat:
            ids, weights = _without_repeats(ids, weights)
        x, ids, weights = (padded(*each, capacity) for each in ((x, 0), (ids, NO_EXPERT), (weights, 0)))
        arrived, local_ids, arrived_weights, handle, event = self.buffer.dispatch(
            _to_fp8(x, routing.fp8_block) if routing.fp8_block else x,
            topk_idx=ids.to(self.id_dtype),
            topk_weights=weights,
            num_experts=routing.experts,
            num_max_tokens_per_rank=limit,
            async_with_compute_stream=True,
            do_cpu_sync=may_wait,
        )

        def combine(run: RunExperts, out: Tensor) -> None:
            event.current_stream_wait(release_handle=True)
            rows = _from_fp8(arrived[0], arrived[1], self.dtype) if routing.fp8_block else arrived
            results = torch.empty_like(rows)
            if len(rows):
                # It numbers a rank's experts from 0, and leaves the rows beyond those that arrived unwritten.
                count, first = handle.psum_num_recv_tokens_per_scaleup_rank[-1], self._first_expert(routing)
                is_routed = (local_ids >= 0) & (torch.arange(len(rows), device=self.device)[:, None] < count)
                arrived_ids = torch.where(is_routed, local_ids + first, NO_EXPERT).to(EXPERT_ID_DTYPE)
                run(rows, arrived_ids, torch.where(is_routed, arrived_weights, 0), results)
            out.copy_(self.buffer.combine(results, handle=handle)[0][:tokens])

        return combine

    def _first_expert(self, routing: Routing) -> int:
        return routing.experts // self.group.size * self.group.rank


def require_deepep(device_type: str, dtype: str, hidden: int) -> None:
    """Before the weights are loaded, which can take minutes."""
    if device_type != "cuda" or dtype != "bfloat16" or hidden % _HIDDEN_MULTIPLE:
        need = f"GPUs, bfloat16 and a hidden size in multiples of {_HIDDEN_MULTIPLE}"
    elif not importlib.util.find_spec("deep_ep"):
        need = "DeepEP 2, which is not installed"
    else:
        return
    raise StartupError(f"--moe-a2a-backend deepep needs {need}. --moe-a2a-backend all_to_all does not")


def deepep_all_to_all(baseline: AllToAll, routings: list[Routing], timeout_seconds: float) -> AllToAll | None:
    os.environ.setdefault("EP_AVOID_RECORD_STREAM", "1")  # CUDA graphs cannot capture `record_stream`.
    # The ranks agree on the import first, since making the buffer is a collective.
    if not (library := on_all_ranks("DeepEP", _load, logging.WARNING)):
        return None
    buffer = on_all_ranks(
        "DeepEP",
        lambda: library.ElasticBuffer(
            baseline.group.handle,
            num_max_tokens_per_rank=baseline.max_capacity,
            hidden=baseline.dim,
            num_topk=max(routing.top_k for routing in routings),
            num_gpu_timeout_secs=max(int(timeout_seconds), 1),
        ),
        logging.WARNING,
    )
    return buffer and DeepEpAllToAll(**vars(baseline), buffer=buffer, id_dtype=library.topk_idx_t)


def _load() -> Any:
    library = importlib.import_module("deep_ep")
    if not hasattr(library, "ElasticBuffer"):
        raise RuntimeError("this is its version 1, and version 2 is needed")
    return library


def _without_repeats(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """DeepEP's kernel asserts that a token's experts differ. So the first of equal ids takes all of their weight."""
    is_same = ids[:, :, None] == ids[:, None, :]
    return ids.masked_fill(is_same.tril(-1).any(2), NO_EXPERT), (is_same * weights[:, None, :]).sum(2)


def _to_fp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    from trunkline.worker.kernels.fast.gemm.dequant import quantize_fp8

    values, scales = quantize_fp8(x, block)
    return values, scales.view(len(x), -1)


def _from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).unflatten(1, (scales.shape[1], -1)).mul_(scales[:, :, None]).flatten(1)
