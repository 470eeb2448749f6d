"""All-reduce kernels, each followed by or fused with the residual add and the RMSNorm."""

import functools
import importlib
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.parallel.group import CommGroup
from trunkline.worker.parallel.symmetric import on_all_ranks, peer_buffers

_OWN_KERNELS = "trunkline.worker.kernels.fast.all_reduce"
_FLASHINFER_TOKENS = 2048


@dataclass
class Reducer:
    """The baseline: NCCL's or Gloo's all-reduce, then the norm. The others are checked against it."""

    group: CommGroup
    norm: AddNorm
    buffer: Tensor  # A sublayer writes its output to the first rows.
    failure: Tensor | None = field(default=None, kw_only=True)  # On the device. It stays set once a peer has timed out.

    def __call__(self, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        self.norm(self.total(len(out)), scale, residual, weight, out)

    def total(self, tokens: int) -> Tensor:
        """The all-reduce alone."""
        x = self.buffer[:tokens]
        self.group.all_reduce(x)
        return x


@dataclass
class SymmetricReducer(Reducer):
    kernel: Any  # SymmetricAllReduce, which is imported only on a GPU.
    two_shot: bool
    fused: bool

    def __call__(self, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        if self.fused:
            self.kernel(scale, residual, weight, out, two_shot=self.two_shot)
        else:
            super().__call__(scale, residual, weight, out)

    def total(self, tokens: int) -> Tensor:
        total = torch.empty_like(self.buffer[:tokens])
        self.kernel(1.0, None, None, total, two_shot=self.two_shot)
        return total


def symmetric_reducers(baseline: Reducer, timeout_seconds: float, *, fused: bool) -> dict[str, Reducer]:
    group, norm = baseline.group, baseline.norm
    module = on_all_ranks("our all-reduce", lambda: importlib.import_module(_OWN_KERNELS), logging.WARNING)
    if not module or group.size > module.MAX_RANKS:
        return {}
    signals = peer_buffers(group, (module.SIGNAL_WORDS,), torch.int64, norm.device)
    buffers = signals and peer_buffers(group, tuple(baseline.buffer.shape), norm.dtype, norm.device)
    if not buffers:
        return {}
    make = functools.partial(module.SymmetricAllReduce, norm, group.rank, buffers, signals, timeout_seconds)
    if not (kernel := on_all_ranks("our all-reduce", make, logging.WARNING)):
        return {}
    reducer = functools.partial(SymmetricReducer, group, norm, kernel.buffer, kernel, failure=kernel.failure)
    return {
        name if fused else f"{name}_unfused": reducer(two_shot, fused)
        for name, two_shot in (("one_shot", False), ("two_shot", True))
    }


@dataclass
class FlashInferReducer(Reducer):
    comm: Any  # flashinfer.comm
    workspace: Tensor

    def __call__(self, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        x = self.buffer[: len(out)]
        self.comm.trtllm_allreduce_fusion(
            allreduce_in=x if scale == 1 else x.mul_(scale),
            world_size=self.group.size,
            world_rank=self.group.rank,
            token_num=len(x),
            hidden_dim=self.norm.dim,
            workspace_ptrs=self.workspace,
            launch_with_pdl=True,
            trigger_completion_at_end=True,
            fp32_acc=True,
            pattern_code=self.comm.AllReduceFusionPattern.kARResidualRMSNorm,
            use_oneshot=None,
            residual_in=residual,
            residual_out=residual,
            norm_out=out,
            rms_gamma=weight,
            rms_eps=self.norm.eps,
            weight_bias=self.norm.norm_offset,
            **dict.fromkeys(("allreduce_out", "quant_out", "scale_out", "scale_factor", "layout_code")),
        )


def flashinfer_reducers(baseline: Reducer, *, may_compile: bool) -> dict[str, Reducer]:
    group, norm = baseline.group, baseline.norm
    if group.size not in (2, 4, 8) or norm.dtype.itemsize != 2 or norm.dim % 8:
        return {}
    if not (comm := on_all_ranks("FlashInfer all-reduce", lambda: _load_flashinfer(norm.device, may_compile))):
        return {}
    buffer = baseline.buffer[:_FLASHINFER_TOKENS]
    made = on_all_ranks(
        "FlashInfer all-reduce",
        lambda: comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(
            group.rank, group.size, len(buffer), norm.dim, group=group.handle
        ),
    )
    return {"flashinfer": FlashInferReducer(group, norm, buffer, comm, made[1])} if made else {}


def _load_flashinfer(device: torch.device, may_compile: bool) -> Any:
    if torch.cuda.get_device_capability(device)[0] not in (9, 10):
        raise RuntimeError("it needs a Hopper or Blackwell GPU")
    from flashinfer import comm
    from flashinfer.jit.comm import gen_trtllm_comm_module

    if not (may_compile or gen_trtllm_comm_module().is_compiled):
        raise RuntimeError("it takes minutes to compile; `trunkline bench allreduce` does that, for later starts")
    comm.trtllm_ar.get_trtllm_comm_module()
    return comm
