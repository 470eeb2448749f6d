"""A join lies between two sublayers: the all-reduce, the residual add and the next RMSNorm."""

from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.layers.builder import Builder
from trunkline.worker.parallel.communicator import Partial, Placement


class Join:
    def __init__(self, builder: Builder, norm_name: str, scale: float, placement: Placement) -> None:
        """`placement` is the one that the next sublayer takes."""
        weight = builder.weights.declare(builder.spec.hidden_size, dummy=Dummy(1.0))
        self._weight = builder.weights.read_into(weight, f"{norm_name}.weight")
        self._scale, self._placement, self._communicator = scale, placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> Tensor:
        return embedded.new_zeros(embedded.shape)

    def residual_from(self, state: Tensor) -> Tensor:
        return state

    def draft_state(self, residual: Tensor, normed: Tensor) -> Tensor:
        return normed

    def __call__(self, output: Partial, residual: Tensor) -> Tensor:
        """Adds a sublayer's scaled output to the residual, in place, and returns the next sublayer's input."""
        return self._communicator.join(output, self._scale, residual, self._weight, self._placement)
