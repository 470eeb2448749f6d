"""Sublayers, with a join before each and after the last."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from trunkline.worker.layers.batch import Batch
from trunkline.worker.parallel.communicator import Partial, Placement


class Sublayer(Protocol):
    placement: Placement  # Of its input.

    def __call__(self, x: Tensor, batch: Batch) -> Partial: ...


class ResidualRule(Protocol):
    """A join. Only it knows what the residual is."""

    def empty_residual(self, embedded: Tensor) -> Any: ...

    def residual_from(self, state: Tensor) -> Any:
        """One that already holds a draft head's input."""

    def draft_state(self, residual: Any, normed: Tensor) -> Tensor:
        """What a draft head reads of the last join."""

    def __call__(self, output: Partial, residual: Any) -> Tensor: ...


MakeJoin = Callable[[int, Placement], ResidualRule]  # Makes the join before the sublayer of that number.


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


def usual_norms(layers: list[str], last: str) -> list[str]:
    return [*(f"{layer}.{norm}_layernorm" for layer in layers for norm in ("input", "post_attention")), last]
