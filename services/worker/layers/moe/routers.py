"""DeepSeek's routers: by score and bias, or by token id."""

import functools

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.reads import WrongType
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE
from trunkline.worker.kernels.ops.scored_route import ScoredRoute
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import ExpertShape, router_logits


class ScoredRouter:
    def __init__(
        self, builder: Builder, config: Config, name: str, shape: ExpertShape, scoring: str, guide: str, *, hashed: bool
    ) -> None:
        """`guide` names the router's bias or, if `hashed`, its table of experts by token id."""
        config.expect("scoring_func", scoring)
        config.expect("topk_method", "noaux_tc")
        groups, kept = config.size("n_group", default=1), config.size("topk_group", default=1)
        size, rest = divmod(shape.experts, groups)
        if rest or kept > groups or kept * size < shape.top_k or (kept < groups and size < 2):
            raise StartupError(
                f"The model's config cannot pick {shape.top_k} of {shape.experts} experts in {kept} of {groups} groups"
            )
        self._logits, self._communicator = router_logits(builder, name, shape), builder.communicator
        self._route = builder.op(
            ScoredRoute,
            experts=shape.experts,
            top_k=shape.top_k,
            scoring=scoring,
            renormalize=config.get(bool, "norm_topk_prob", default=True),
            scale=config.get(float, "routed_scaling_factor"),
            groups=groups,
            kept_groups=kept,
            hashed=hashed,
            most_tokens=builder.limits.expert_tokens,
        )
        weights, stored = builder.weights, f"{name}.{guide}"
        if not hashed:
            self._guide = weights.read_vector(stored, shape.experts)
            return
        self._guide = weights.declare(config.size("vocab_size"), shape.top_k, dummy=Dummy(), dtype=EXPERT_ID_DTYPE)
        weights.read(stored, tuple(map(Shard.whole, self._guide.shape)), functools.partial(self._take_table, stored))
        if weights.is_dummy:
            weights.after_load(self._spread_table)

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Tensor:
        token_ids = None
        if self._route.hashed:
            token_ids = batch.once("routed token ids", lambda: self._communicator.for_experts(batch.token_ids))
        return self._route(self._logits(x), self._guide, token_ids, batch.route_modes, ids)

    def _take_table(self, name: str, table: Tensor) -> None:
        if table.is_floating_point():
            raise WrongType(table.dtype)
        if not 0 <= int(table.min()) <= int(table.max()) < self._route.experts:
            raise StartupError(f"{name} lists experts other than the model's {self._route.experts}")
        self._guide.copy_(table)

    def _spread_table(self) -> None:
        self._guide.copy_(torch.arange(self._guide.numel()).view_as(self._guide) % self._route.experts)
