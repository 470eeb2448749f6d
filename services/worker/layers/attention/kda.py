"""Kimi Delta Attention (KDA): the delta rule with a decay for each key channel, and low-rank gates."""

import torch
from torch import Tensor

from trunkline.common.models.specs import DeltaNetSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.gated_delta_net import DeltaWeights
from trunkline.worker.layers.attention.gated_delta_net import DeltaRule, flat_parts, read_convolution
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, RowParallelLinear
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.parallel.communicator import Partial


class KimiDeltaAttention(DeltaRule):
    def __init__(self, builder: Builder, spec: DeltaNetSpec, name: str, peers: list[str]) -> None:
        weights, dim = builder.weights, spec.key_dim
        heads = builder.sharding.tp_shard(spec.key_heads, "linear attention heads")
        channels, rank = heads.times(dim), Shard.whole(dim)
        if weights.has(f"{name}.conv1d.weight"):  # Saved under transformers' in-memory names.
            forget = f"{name}.forget_gate"
            convolutions = [(f"{name}.conv1d", part) for part in flat_parts(heads, dim, dim, dim)]
        else:
            forget, convolutions = name, [(f"{name}.{part}_conv1d", channels) for part in "qkv"]

        self._project_qkv = Linear(builder, builder.hidden, [(f"{name}.{part}_proj", channels) for part in "qkv"])
        low_rank = [(f"{forget}.f_a_proj", rank), (f"{name}.g_a_proj", rank), (f"{name}.b_proj", heads)]
        self._project_gates = Linear(builder, builder.hidden, low_rank, quantizable=False)
        self._gate_dims = [shard.size for _, shard in low_rank]
        self._time_steps, self._output_gates = (
            Linear(builder, rank, [(module, channels)], quantizable=False)
            for module in (f"{forget}.f_b_proj", f"{name}.g_b_proj")
        )
        self._output = RowParallelLinear(builder, f"{name}.o_proj", channels)

        rates = weights.declare(2, channels.size, dummy=Dummy(-1.0, 1.0), dtype=torch.float32)
        weights.read_into(rates[0].view(heads.size, dim), f"{forget}.A_log", heads)  # A head's channels share it.
        weights.read_into(rates[1], f"{forget}.dt_bias", channels)
        norm_weight = weights.parameter(f"{name}.o_norm.weight", dim, dummy=1.0)
        convolution = read_convolution(builder, convolutions, spec.conv_kernel)
        super().__init__(builder, spec, name, peers, heads, DeltaWeights(convolution, rates, norm_weight))

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        side_by_side(x, lambda: self._project_qkv(x, self._qkvz[: len(x)]), lambda: self._write_gates(x))
        batch.run_eagerly(self._attend)
        return self._output.partial(self._attended[: len(x)])

    def _write_gates(self, x: Tensor) -> None:
        forget, gate, beta = self._project_gates(x).split(self._gate_dims, dim=1)
        parts = self._time_steps(forget.contiguous()), self._output_gates(gate.contiguous()), beta
        torch.cat(parts, dim=1, out=self._ba[: len(x)])
