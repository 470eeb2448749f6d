"""Facts about the GPU, and programmatic dependent launch (PDL).

With PDL, on Hopper and later, a kernel may start while the one before it still runs. It must call `pdl_wait` before it
writes. Until then it may read only what is final: weights, plans, routes and the keys of earlier steps.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from trunkline.worker.jit.triton_launchers import isolate_launchers
from trunkline.worker.kernels.ops.base import Op

isolate_launchers()  # Here, since every file that launches a Triton kernel imports this one.


@triton.jit
def pdl_trigger(PDL: tl.constexpr):
    """Lets the next kernel start, and load its weights."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Returns when all earlier kernels have ended."""
    if PDL:
        gdc_wait()


@triton.jit
def pdl_sync(PDL: tl.constexpr):
    pdl_trigger(PDL)
    pdl_wait(PDL)


@triton.jit
def prefetch(starts, BYTES: tl.constexpr):
    """Prefetches that many bytes from each start into L2. It needs Hopper or later."""
    sizes = tl.full(starts.shape, BYTES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [starts, sizes], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_span(start, COUNT: tl.constexpr):
    """As `prefetch`, for that many elements from one start. Only the first thread asks."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [start, COUNT * start.dtype.element_ty.primitive_bitwidth // 8], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@functools.cache
def sm_major(device: torch.device) -> int:
    """The major compute capability: 9 for Hopper. Triton's interpreter, which runs on a CPU, counts as Ampere."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8


@functools.cache
def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@functools.cache
def shared_memory_limit(device: torch.device) -> int:
    """Bytes for one block: 227 KiB on Hopper, but only 99 KiB at compute capability 8.6, 8.9 and 12."""
    if device.type != "cuda":
        return 1 << 20
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


@functools.cache
def pdl_args(device: torch.device) -> dict[str, Any]:
    """Launch arguments for a kernel with a PDL parameter."""
    return {"PDL": True, "launch_pdl": True} if sm_major(device) >= 9 else {"PDL": False}


def unsupported_by_tensor_cores(op: Op, *reduced_sizes: int) -> str | None:
    if sm_major(op.device) < 8:
        return "it needs an Ampere GPU or later"
    if op.dtype == torch.float32:
        return "it needs a 16-bit dtype"
    if any(size % 16 for size in reduced_sizes):
        return f"it needs dimensions that are multiples of 16, not {reduced_sizes}"
    return None


def dividing_block(size: int, largest: int) -> int:
    """The largest power of two, up to `largest`, that divides `size`. Such blocks need no mask."""
    return min(size & -size, largest)
