"""MoE layers whose routed experts work at a width of their own, between two projections."""

from collections.abc import Callable

import torch
from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.norms import HeadNorm, NormedSum
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear
from trunkline.worker.layers.moe.layer import UNSUMMED_TOKENS, MixtureOfExperts
from trunkline.worker.layers.moe.routers import GroupedTopKRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import ExpertStorage
from trunkline.worker.parallel.all_to_all.base import RunExperts
from trunkline.worker.parallel.communicator import Partial


class LatentMoe(MixtureOfExperts):
    """Each rank has both projections whole. The second is linear, so it takes the rank's partial sum."""

    projections = "fc1_latent_proj", "fc2_latent_proj"

    def __init__(
        self,
        builder: Builder,
        spec: MoeSpec,
        layer: int,
        name: str,
        storage: ExpertStorage,
        shared: SharedExpert | None,
    ) -> None:
        super().__init__(builder, spec, layer, GroupedTopKRouter(builder, spec, f"{name}.gate"), storage, shared)
        assert spec.latent_dim
        latent, tokens = Shard.whole(spec.latent_dim), builder.limits.expert_tokens
        narrow, widen = (f"{name}.{module}" for module in self.projections)
        self._narrow = Linear(builder, builder.hidden, [(narrow, latent)], max_tokens=tokens)
        self._widen = Linear(builder, latent, [(widen, builder.hidden)], max_tokens=tokens)

    def _latent(self, x: Tensor) -> Tensor:
        return self._narrow(x)

    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[RunExperts], Partial]:
        combine_latent = super()._send(self._latent(x), ids, weights)

        def combine(run: RunExperts) -> Partial:
            latent, output = combine_latent(run), self._communicator.output(len(x), self.placement)
            self._widen(latent.values, output.values)
            return output

        return combine


class NormedLatentMoe(LatentMoe):
    """Muse Spark's, with a norm on the experts' input and on each one's output. A rank must hold whole experts."""

    projections = "pre_expert_proj", "post_expert_proj"

    def __init__(self, builder: Builder, spec: MoeSpec, layer: int, name: str, storage: ExpertStorage) -> None:
        super().__init__(builder, spec, layer, name, storage, None)
        builder.sharding.require_whole_experts()
        dim, tokens = self._experts.hidden, builder.limits.expert_tokens
        norms = f"{name}.pre_expert_norm", f"{name}.experts.post_expert_norm"
        self._input_weight, self._output_factors = builder.norm_weights(norms, dim)
        self._input_norm = builder.op(HeadNorm, heads=1, head_dim=dim, eps=builder.spec.norm_eps, max_tokens=tokens)
        self._sum = builder.op(NormedSum, dim=dim, top_k=spec.top_k, eps=spec.output_eps, max_tokens=tokens)

    def _latent(self, x: Tensor) -> Tensor:
        self._input_norm(latent := self._narrow(x), None)
        return latent.mul_(self._input_weight)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        """To the experts' kernel, each pair of a token and an expert is a token, so that no output is summed yet."""
        for start in range(0, len(x), UNSUMMED_TOKENS):
            part = slice(start, start + UNSUMMED_TOKENS)
            pairs = x[part, None].expand(-1, self.spec.top_k, -1).flatten(0, 1).contiguous()
            outputs = torch.empty_like(pairs)
            super()._run(pairs, ids[part].reshape(-1, 1), weights.new_ones(len(pairs), 1), outputs)
            self._sum(outputs, self._output_factors, weights[part], out[part])
