"""Mamba-2. It has the delta rule's states and kernels, with C as the query, B as the key and x as the value."""

import torch
from torch import Tensor

from trunkline.common.models.specs import DeltaNetSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.gated_delta_net import DeltaWeights
from trunkline.worker.kernels.ops.norms import GatedGroupNorm
from trunkline.worker.layers.attention.gated_delta_net import DeltaRule, flat_parts
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, RowParallelLinear
from trunkline.worker.parallel.communicator import Partial


class Mamba2(DeltaRule):
    def __init__(self, builder: Builder, spec: DeltaNetSpec, name: str, peers: list[str]) -> None:
        weights, taps = builder.weights, spec.conv_kernel
        groups, members = builder.sharding.tp_shard(spec.key_heads, "Mamba groups"), spec.value_heads // spec.key_heads
        width = members * spec.value_dim
        z, x, b, c, dt = flat_parts(groups, width, width, spec.key_dim, spec.key_dim, members)
        self._project_steps = Linear(builder, builder.hidden, [(f"{name}.in_proj", dt)])
        self._project_qkvz = Linear(builder, builder.hidden, [(f"{name}.in_proj", part) for part in (c, b, x, z)])
        self._output = RowParallelLinear(builder, f"{name}.out_proj", groups.times(width))
        self._norm = builder.op(GatedGroupNorm, groups=groups.size, dim=width, eps=builder.spec.norm_eps)

        parts = flat_parts(groups, width, spec.key_dim, spec.key_dim)[::-1]
        sizes = [part.size for part in parts]
        convolution = weights.declare(taps + 1, sum(sizes), dummy=Dummy(std=taps**-0.5))
        for target, part in zip(convolution.T.split(sizes), parts, strict=True):
            weights.read_into(target[:, :taps], f"{name}.conv1d.weight", part, Shard.whole(1), Shard.whole(taps))
            weights.read_into(target[:, taps], f"{name}.conv1d.bias", part)
        rates = weights.declare(3, groups.size * members, dummy=Dummy(-1.0, 1.0), dtype=torch.float32)
        for row, tensor in zip(rates, ("A_log", "dt_bias", "D"), strict=True):
            weights.read_into(row, f"{name}.{tensor}", groups.times(members))
        norm_weight = weights.parameter(f"{name}.norm.weight", groups.times(width), dummy=1.0)
        super().__init__(builder, spec, name, peers, groups, DeltaWeights(convolution, rates, norm_weight))

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        self._project_steps(x, self._ba[: len(x)])
        self._project_qkvz(x, qkvz := self._qkvz[: len(x)])
        batch.run_eagerly(self._attend)
        return self._output.partial(self._norm(self._attended[: len(x)], qkvz, self._weights.norm_weight))
