"""The forward pass: sublayers, with a join (all-reduce, residual add and norm) before each and after the last."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import Join
from trunkline.worker.parallel.communicator import Partial, Placement


class Sublayer(Protocol):
    placement: Placement  # Of its input.

    def __call__(self, x: Tensor, batch: Batch) -> Partial: ...


class ResidualRule(Protocol):
    """A join. Only it knows what the residual is."""

    def empty_residual(self, embedded: Tensor) -> Any: ...

    def residual_from(self, state: Tensor) -> Any:
        """A residual that starts from an MTP head's input."""

    def draft_state(self, residual: Any, normed: Tensor) -> Tensor:
        """The hidden state that an MTP head reads after the last join."""

    def __call__(self, output: Partial, residual: Any) -> Tensor: ...


MakeJoin = Callable[[int, Placement], ResidualRule]  # Makes the join before that sublayer.


class Stack:
    def __init__(self, sublayers: list[Sublayer], make_join: MakeJoin) -> None:
        self.sublayers = sublayers
        placements = [*(sublayer.placement for sublayer in sublayers), Placement.OWN]
        self.rule, *self._joins = map(make_join, range(len(placements)), placements)

    def __call__(self, entering: Partial, residual: Any, batch: Batch) -> Tensor:
        x = self.rule(entering, residual)
        for sublayer, join in zip(self.sublayers, self._joins, strict=True):
            x = join(sublayer(x, batch), residual)
        return x


def usual_joins(
    builder: Builder, layers: list[str], last_norm: str, first_scale: float = 1.0, scale: float = 1.0
) -> MakeJoin:
    norms = [*(f"{layer}.{norm}_layernorm" for layer in layers for norm in ("input", "post_attention")), last_norm]
    return lambda index, placement: Join(builder, norms[index], scale if index else first_scale, placement)
