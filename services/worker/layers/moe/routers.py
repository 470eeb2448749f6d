"""MoE routers. A call writes each token's experts to `ids`, and returns their weights."""

import functools

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.shard_loaders import WrongType
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, TopKOp
from trunkline.worker.kernels.ops.scored_route import GroupedTopKOp
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear


def _gate(builder: Builder, spec: MoeSpec, name: str, *, bias: bool = False) -> Linear:
    outputs, tokens = [(name, Shard.whole(spec.experts))], builder.limits.expert_tokens
    return Linear(
        builder, builder.hidden, outputs, bias=bias, quantizable=False, out_dtype=torch.float32, max_tokens=tokens
    )


class SoftmaxRouter:
    def __init__(self, builder: Builder, spec: MoeSpec, name: str, *, bias: bool = False) -> None:
        self._logits, tokens = _gate(builder, spec, name, bias=bias), builder.limits.expert_tokens
        self._route = builder.op(
            TopKOp, experts=spec.experts, top_k=spec.top_k, renormalize=spec.renormalize, max_tokens=tokens
        )

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Tensor:
        return self._route(self._logits(x), batch.route_modes, ids)


class GroupedTopKRouter:
    """DeepSeek's: grouped top-k by score plus a correction bias, or hash routing by token id."""

    def __init__(self, builder: Builder, spec: MoeSpec, name: str, tensor: str | None = None) -> None:
        """`tensor` is the whole name of the bias or, with hash routing, of the table of experts by token id."""
        self._logits, self._communicator = _gate(builder, spec, name), builder.communicator
        self._logit_scale = spec.logit_scale
        self._route = builder.op(
            GroupedTopKOp,
            experts=spec.experts,
            top_k=spec.top_k,
            scoring=spec.scoring,
            renormalize=spec.renormalize,
            scale=spec.routed_scale,
            groups=spec.groups,
            kept_groups=spec.kept_groups,
            hashed=spec.hashed,
            max_tokens=builder.limits.expert_tokens,
        )
        weights, stored = builder.weights, tensor or f"{name}.e_score_correction_bias"
        if not spec.hashed:
            self._bias_or_table = weights.parameter(stored, spec.experts)
            return
        shape = builder.spec.vocab_size, spec.top_k
        self._bias_or_table = weights.declare(*shape, dummy=Dummy(cycle=spec.experts), dtype=EXPERT_ID_DTYPE)
        weights.read(stored, tuple(map(Shard.whole, shape)), functools.partial(self._load_table, stored))

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Tensor:
        token_ids = None
        if self._route.hashed:
            token_ids = batch.once("routed token ids", lambda: self._communicator.for_experts(batch.token_ids))
        logits = self._logits(x) if self._logit_scale == 1 else self._logits(x).mul_(self._logit_scale)
        return self._route(logits, self._bias_or_table, token_ids, batch.route_modes, ids)

    def _load_table(self, name: str, table: Tensor) -> None:
        if table.is_floating_point():
            raise WrongType(table.dtype)
        if not 0 <= int(table.min()) <= int(table.max()) < self._route.experts:
            raise StartupError(f"{name} lists experts other than the model's {self._route.experts}")
        self._bias_or_table.copy_(table)
