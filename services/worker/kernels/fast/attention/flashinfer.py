"""Prefill attention through FlashInfer."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import sm_major, unsupported_by_tensor_cores
from trunkline.worker.kernels.host_copy import staged
from trunkline.worker.kernels.ops.attention import CacheScales, PrefillAttention, Span
from trunkline.worker.step import STEPS_IN_FLIGHT

_WORKSPACE_BYTES = 256 << 20


class FlashInferPrefillAttention(PrefillAttention):
    def unsupported_reason(self) -> str | None:
        if self.head_dim not in (64, 128, 256):
            return f"it needs heads of 64, 128 or 256 channels, not {self.head_dim}"
        if self.window or self.has_sinks or self.cache_dtype:
            return "it takes no window, no sinks, and no cache of another type than the model's"
        return unsupported_by_tensor_cores(self)

    @functools.cached_property
    def _wrappers(self) -> Iterator[tuple[BatchPrefillWithPagedKVCacheWrapper, torch.cuda.Event]]:
        """A wrapper stages its schedule in one pinned buffer. Its event tells when the GPU has copied that."""
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        # "auto" would switch between two modules by query length, and compile the second while serving.
        backend = "fa3" if sm_major(self.device) == 9 else "fa2"
        wrap = functools.partial(BatchPrefillWithPagedKVCacheWrapper, workspace, "NHD", backend=backend)
        return itertools.cycle([(wrap(), torch.cuda.Event()) for _ in range(STEPS_IN_FLIGHT)])

    def plan(self, page_table: Tensor, spans: list[Span]) -> BatchPrefillWithPagedKVCacheWrapper:
        pages = [pages for _, pages in self._page_lists(page_table, spans)]
        wrapper, copied = next(self._wrappers)
        copied.synchronize()  # More plans may be queued than there are wrappers: a draft head makes its own, for one.
        wrapper.plan(
            staged([0, *itertools.accumulate(span.count for span in spans)], torch.int32, self.device),
            staged([0, *itertools.accumulate(map(len, pages))], torch.int32, self.device),
            torch.cat(pages),
            staged([(span.start + span.count - 1) % self.page_tokens + 1 for span in spans], torch.int32, self.device),
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.page_tokens,
            causal=True,
            sm_scale=self.scale,
            q_data_type=self.dtype,
        )
        copied.record()
        return wrapper

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        plan.run(query, cache.unbind(3), out=out)
