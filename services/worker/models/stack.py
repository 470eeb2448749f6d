"""The forward pass: sublayers, with a join (all-reduce, residual add and norm) before each and after the last."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from torch import Tensor

from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.join import GatedJoin, HyperJoin, Join
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.parallel.communicator import Partial, Placement


class Sublayer(Protocol):
    placement: Placement  # Of its input.

    def __call__(self, x: Tensor, batch: Batch) -> Partial: ...


class Attention(Sublayer, Protocol):
    def store(self, x: Tensor, batch: Batch) -> None: ...


MakeJoin = Callable[[int, Placement], Join | HyperJoin | GatedJoin]  # Makes the join before that sublayer.


class Stack:
    """Only the joins know what the residual is."""

    def __init__(self, sublayers: list[Sublayer], make_join: MakeJoin, first: int = 0) -> None:
        """`first` counts the sublayers of earlier pipeline stages. A stage ends with the join before the next one."""
        self.sublayers = sublayers
        if not first:
            self.first_join = make_join(0, sublayers[0].placement)
        placements = [*(sublayer.placement for sublayer in sublayers[1:]), Placement.OWN]
        self._joins = [make_join(index, placement) for index, placement in enumerate(placements, first + 1)]
        self.last_join = self._joins[-1]
        self.taps: dict[int, list[Tensor]] = {}  # After that many sublayers, the residual is copied to those buffers.
        self.additions: dict[int, Callable[[Tensor, Batch], None]] = {}  # There, each adds to the residual.

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return [sublayer for sublayer in self.sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, entering: Partial, residual: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the hidden states after the final norm, and those that an MTP head reads."""
        return self.resume(self.first_join(entering, residual, batch), residual, batch)

    def store(self, entering: Partial, residual: Any, batch: Batch) -> None:
        """Only writes the first sublayer's KV cache. That is all the state of a stack with one layer."""
        cast(Attention, self.sublayers[0]).store(self.first_join(entering, residual, batch), batch)

    def resume(self, x: Tensor, residual: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The same, from the first sublayer's input."""
        for count, (sublayer, join) in enumerate(zip(self.sublayers, self._joins, strict=True), 1):
            if count in self.additions:
                self.additions[count](residual, batch)
            x = join(sublayer(x, batch), residual, batch)
            for buffer in self.taps.get(count, ()):
                buffer[: len(residual)] = residual
        return x, self.last_join.draft_state(residual, x)
