"""MiniMax-M2's QK-norm, which spans all heads, and so all ranks of an attention group."""

from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.cross_head_norm import CrossHeadNormOp
from trunkline.worker.layers.builder import Builder


class CrossHeadNorm:
    def __init__(self, builder: Builder, name: str, queries: Shard, keys: Shard) -> None:
        """The shards are this rank's channels."""
        self._weight = builder.weights.declare(queries.size + keys.size, dummy=Dummy(1.0))
        builder.weights.read_into(self._weight[: queries.size], f"{name}.q_norm.weight", queries)
        builder.weights.read_into(self._weight[queries.size :], f"{name}.k_norm.weight", keys)
        self._op = builder.op(CrossHeadNormOp, queries=queries.size, keys=keys.size, eps=builder.spec.norm_eps)
        self._communicator = builder.communicator

    def __call__(self, qkv: Tensor) -> None:
        # Every rank has equally many channels, so the mean of their means is right for replicated KV heads too.
        self._op(qkv, self._communicator.mean_over_heads(self._op.mean_squares(qkv)), self._weight)
