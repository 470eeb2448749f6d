"""An expert that every token visits."""

from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.shared_gate import GatedAdd
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import FeedForward


class GatedSharedExpert:
    """Weighted by a sigmoid of the token."""

    def __init__(self, builder: Builder, name: str, gate_name: str, hidden: int, width: int) -> None:
        self.term = FeedForward(builder, name, hidden, width).term
        self._gate = builder.weights.declare(hidden, dummy=Dummy(std=hidden**-0.5))
        builder.weights.read_into(self._gate, f"{gate_name}.weight", Shard.whole(1), Shard.whole(hidden))
        self._add = builder.op(GatedAdd, width=hidden)

    def add_term(self, x: Tensor, term: Tensor, total: Tensor) -> None:
        self._add(x, self._gate, term, total)
