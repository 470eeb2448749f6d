"""Attention through FlashInfer's TensorRT-LLM kernels."""

import functools
import itertools
from typing import Any

import torch
from flashinfer.decode import trtllm_batch_decode_with_kv_cache
from flashinfer.prefill import trtllm_batch_context_with_kv_cache
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import sm_major, unsupported_by_tensor_cores
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PagedAttention, PrefillAttention, Span
from trunkline.worker.quantization.fp8 import E4M3, E4M3_MAX

_WORKSPACE_BYTES = 128 << 20


class _TrtllmAttention(PagedAttention):
    """A plan is FlashInfer's function, bound to the arguments that all layers share."""

    @property
    def rounds_to(self) -> torch.dtype:
        return self.cache_dtype or self.dtype

    def unsupported_reason(self) -> str | None:
        if sm_major(self.device) != 10:
            return "it needs a Blackwell GPU of compute capability 10.x; on this one use --attention-backend auto"
        if self.page_tokens not in (16, 32, 64, 128):
            return f"it needs --page-size 16, 32, 64 or 128, not {self.page_tokens}"
        if self.head_dim not in (64, 128, 256) or self.cache_dtype not in (None, E4M3):
            return "it needs heads of 64, 128 or 256 channels, cached in FP8 or in the model's dtype"
        return unsupported_by_tensor_cores(self)

    @functools.cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    def _block_tables(self, page_table: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        tables = page_table.index_select(0, slots)
        if self.window:  # The kernel loads whole tiles, so freed pages are replaced by the padding page.
            ends = torch.arange(1, tables.shape[1] + 1, device=self.device) * self.page_tokens
            tables.masked_fill_(ends <= starts[:, None] + 1 - self.window, 0)
        return tables

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        plan(
            query=query.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3) if self.cache_dtype else query,
            kv_cache=cache.unbind(3),
            kv_layout="NHD",
            workspace_buffer=self._workspace,
            bmm1_scale=self.scale * scales.key,
            bmm2_scale=scales.value,
            window_left=(self.window or 0) - 1,
            sinks=sinks,
            out=out,
        )


class TrtllmDecodeAttention(_TrtllmAttention, DecodeAttention):
    graph_safe = True

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> functools.partial[Any]:
        return functools.partial(
            trtllm_batch_decode_with_kv_cache,
            block_tables=self._block_tables(page_table, slots, positions),
            seq_lens=positions + 1,
            max_seq_len=page_table.shape[1] * self.page_tokens,
        )


class TrtllmPrefillAttention(_TrtllmAttention, PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> functools.partial[Any]:
        on_device = functools.partial(upload, dtype=torch.int32, device=self.device)
        slots, starts, counts = map(list, zip(*spans, strict=True))
        lengths = [span.start + span.count for span in spans]
        return functools.partial(
            trtllm_batch_context_with_kv_cache,
            block_tables=self._block_tables(page_table, on_device(slots), on_device(starts)),
            batch_size=len(spans),
            seq_lens=on_device(lengths),
            max_q_len=max(counts),
            max_kv_len=max(lengths),
            cum_seq_lens_q=on_device([0, *itertools.accumulate(counts)]),
            cum_seq_lens_kv=on_device([0, *itertools.accumulate(lengths)]),
        )
