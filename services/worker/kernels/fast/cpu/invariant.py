"""Batch-invariant kernels for a CPU, for the ops whose references round a row differently by its place in the batch."""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.fast.cpu.by_token import by_token
from trunkline.worker.kernels.fast.cpu.decode import CpuExperts, CpuLinear
from trunkline.worker.kernels.ops import norms
from trunkline.worker.kernels.ops.attention import GateHeads, PrefillAttention, Span
from trunkline.worker.kernels.ops.dense import AddNorm, GatedAdd, SwiGlu, WeightedOp, rms_norm
from trunkline.worker.kernels.ops.gated_streams import MixStreams
from trunkline.worker.kernels.ops.hyper_connection import HyperConnect
from trunkline.worker.kernels.ops.mla import CacheReader, IndexerTopKOp, MlaOp, PagedEntries
from trunkline.worker.kernels.ops.mla_inputs import Compress, GroupedLinear, PoolKeys
from trunkline.worker.kernels.ops.moe import Activate, Activation
from trunkline.worker.kernels.ops.ngram_embedding import NgramInject
from trunkline.worker.kernels.ops.scored_route import GroupedTopKOp
from trunkline.worker.kernels.ops.sparse_attention import BlockTopK, SparseAttention
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.unquantized import Unquantized


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    return functional.linear(x, matrix.values, matrix.bias)


_products = by_token(_product, "x")
_activate = by_token(Activation.__call__, "gate", "up")


def _dequantized(op: WeightedOp, matrix: Matrix, **options: bool) -> Matrix:
    return Matrix(op.format.dequantize(matrix, op.dtype, **options), bias=matrix.bias)


class _InCOrByToken(WeightedOp):
    """The C kernel at every batch size, if it takes the weights. Otherwise torch's product, a row at a time."""

    max_rows = math.inf

    @functools.cached_property
    def _runs_in_c(self) -> bool:
        return super().unsupported_reason() is None

    def unsupported_reason(self) -> None:
        return None


class CpuInvariantLinear(_InCOrByToken, CpuLinear):
    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if self._runs_in_c:
            super().__call__(x, matrix, out)
        else:
            out.copy_(_products(x.float(), _dequantized(self, matrix).map(Tensor.float)))


class CpuInvariantExperts(_InCOrByToken, CpuExperts):
    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        if self._runs_in_c:
            return super().__call__(x, ids, weights, first, gate_up, down, out)
        total, parts = torch.zeros(out.shape), self.activation.parts
        for expert in (each for each in (ids.unique() - first).tolist() if 0 <= each < self.local_experts):
            tokens, ranks = (ids == first + expert).nonzero().unbind(1)
            own_up, own_down = (stack.map(operator.itemgetter(expert)) for stack in (gate_up, down))
            both = _products(x[tokens], _dequantized(self, own_up, alternating=parts == 2))
            inner = _activate(self.activation, both[:, ::parts], both[:, parts - 1 :: parts])
            total.index_add_(0, tokens, _products(inner, _dequantized(self, own_down)) * weights[tokens, ranks, None])
        out.copy_(total)


class CpuInvariantGroupedLinear(GroupedLinear):
    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        plain = dataclasses.replace(self.as_kernel(GroupedLinear), format=Unquantized())
        return by_token(plain.__call__, "x")(x, _dequantized(self, matrix))


class CpuInvariantSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (gate / (1 + (-self.alpha * gate).exp()) * (up + self.up_offset)).to(self.dtype)


class CpuInvariantAddNorm(AddNorm):
    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        out.copy_(rms_norm(residual.copy_(x.float() * scale + residual), weight, self.eps, self.norm_offset))


class CpuInvariantPrefillAttention(PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> Any:
        """Runs each token as a decode."""
        tokens = [Span(slot, start + at, 1) for slot, start, count in spans for at in range(count)]
        return self._page_lists(page_table, tokens)


class _Places(NamedTuple):
    slots: Tensor
    positions: Tensor


class _ReaderByToken(CacheReader):
    def plan(self, slots: Tensor, positions: Tensor) -> Any:
        return _Places(slots, positions)

    def _own_plan(self, places: _Places) -> Any:
        return super().plan(*places)


class CpuInvariantMla(_ReaderByToken, MlaOp):
    def unsupported_reason(self) -> str | None:
        return "it takes no --dcp-size" if self.is_partial else None

    def _attend(self, query: Tensor, swa: Any, kv: Any, chosen: Any, sinks: Any, plan: Any, *rest: Any) -> Tensor:
        return MlaOp.__call__(self, query, swa, kv, chosen, sinks, self._own_plan(plan), *rest)

    __call__ = by_token(_attend, "query", "chosen", "plan")


class CpuInvariantIndexerTopK(_ReaderByToken, IndexerTopKOp):
    def _select(self, query: Tensor, weights: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        return IndexerTopKOp.__call__(self, query, weights, keys, self._own_plan(plan))

    __call__ = by_token(_select, "query", "weights", "plan")


class CpuInvariantBlockTopK(_ReaderByToken, BlockTopK):
    def _select(self, query: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        return BlockTopK.__call__(self, query, keys, self._own_plan(plan))

    __call__ = by_token(_select, "query", "plan")


class CpuInvariantNormedSum(norms.NormedSum):
    _sum = by_token(norms.NormedSum.__call__, "outputs", "weights", "out")

    def __call__(self, outputs: Tensor, factors: Tensor, weights: Tensor, out: Tensor) -> None:
        self._sum(outputs.unflatten(0, (-1, self.top_k)), factors, weights, out)


class CpuInvariantSparseAttention(SparseAttention):
    __call__ = by_token(SparseAttention.__call__, "query", "chosen", "slots", "positions", "out")


class CpuInvariantCompress(Compress):
    __call__ = by_token(Compress.__call__, "x", "slots", "positions")


class CpuInvariantPoolKeys(PoolKeys):
    __call__ = by_token(PoolKeys.__call__, "x", "slots", "positions")


class CpuInvariantGroupedTopK(GroupedTopKOp):
    __call__ = by_token(GroupedTopKOp.__call__, "logits", "token_ids", "modes", "ids")


class CpuInvariantActivate(Activate):
    __call__ = by_token(Activate.__call__, "gate_up")


class CpuInvariantGateHeads(GateHeads):
    __call__ = by_token(GateHeads.__call__, "attended", "qkv")


class CpuInvariantGatedAdd(GatedAdd):
    __call__ = by_token(GatedAdd.__call__, "x", "term", "total")


class CpuInvariantHeadNorm(norms.HeadNorm):
    __call__ = by_token(norms.HeadNorm.__call__, "rows", "gates")


class CpuInvariantGatedGroupNorm(norms.GatedGroupNorm):
    __call__ = by_token(norms.GatedGroupNorm.__call__, "x", "gate_rows")


class CpuInvariantHyperConnect(HyperConnect):
    __call__ = by_token(HyperConnect.__call__, "x", "streams", "out")


class CpuInvariantMixStreams(MixStreams):
    __call__ = by_token(MixStreams.__call__, "normed", "low_rank", "post", "out")


class CpuInvariantNgramInject(NgramInject):
    __call__ = by_token(NgramInject.__call__, "keys_and_value", "queries", "slots", "positions", "streams")
