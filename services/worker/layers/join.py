"""Between two sublayers: the residual rule and the next norm."""

from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.builder import Builder


class Join:
    def __init__(self, builder: Builder, norm_name: str, hidden: int, eps: float, scale: float) -> None:
        self._gain = builder.weights.read_into(builder.weights.declare(hidden, dummy=Dummy(1.0)), f"{norm_name}.weight")
        self._scale = scale
        self._add_norm = builder.op(AddNorm, width=hidden, eps=eps)

    def __call__(self, output: Tensor, residual: Tensor) -> Tensor:
        """Adds a sublayer's scaled output to the residual, in place, and returns the next sublayer's input."""
        return self._add_norm(output, self._scale, residual, self._gain)
