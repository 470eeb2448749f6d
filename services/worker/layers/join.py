"""Between two sublayers: the sum over ranks, the residual rule and the next norm."""

from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.layers.builder import Builder
from trunkline.worker.parallel.communicator import Partial, Placement


class Join:
    def __init__(self, builder: Builder, norm_name: str, hidden: int, scale: float, placement: Placement) -> None:
        """`placement` is the one that the next sublayer takes."""
        self._gain = builder.weights.read_into(builder.weights.declare(hidden, dummy=Dummy(1.0)), f"{norm_name}.weight")
        self._scale, self._placement, self._communicator = scale, placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> Tensor:
        return embedded.new_zeros(embedded.shape)

    def residual_from(self, state: Tensor) -> Tensor:
        return state

    def draft_state(self, residual: Tensor, normed: Tensor) -> Tensor:
        return normed

    def __call__(self, output: Partial, residual: Tensor) -> Tensor:
        """Adds a sublayer's scaled output to the residual, in place, and returns the next sublayer's input."""
        return self._communicator.join(output, self._scale, residual, self._gain, self._placement)
