"""A step's tokens on the device, at fixed addresses so that graphs can read them."""

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.kernels.host_copy import staged
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.step import StepPlan

_ON_DEVICE = -1  # In place of a decode's token and position, which the step before leaves in `next_input`.


def spans_of(plan: StepPlan) -> list[Span]:
    return [Span(chunk.slot, chunk.start, len(chunk.token_ids)) for chunk in plan.chunks]


def token_count(plan: StepPlan) -> int:
    return len(plan.decode_slots) + sum(len(chunk.token_ids) for chunk in plan.chunks)


class StepInputs:
    def __init__(self, max_tokens: int, padding_slot: int, next_input: Tensor) -> None:
        self._padding_slot = padding_slot
        self._next_input = next_input
        self._buffer = next_input.new_zeros(3 * max_tokens)
        self._decodes_written: list[int] | None = None

    def _columns(self, size: int) -> Tensor:
        return self._buffer[: 3 * size].view(3, size)

    def write(self, plan: StepPlan, size: int) -> None:
        """Pads the plan's tokens to `size`. Steady decoding uploads nothing."""
        decodes = None if plan.chunks else [size, *plan.decode_slots]
        if decodes is not None and decodes == self._decodes_written:
            return
        self._decodes_written = decodes
        slots, token_ids, positions = columns = np.zeros((3, size), dtype=np.int32)
        row = len(plan.decode_slots)
        slots[:row], columns[1:, :row] = plan.decode_slots, _ON_DEVICE
        for chunk in plan.chunks:
            count = len(chunk.token_ids)
            slots[row : row + count] = chunk.slot
            token_ids[row : row + count] = chunk.token_ids
            positions[row : row + count] = np.arange(chunk.start, chunk.start + count)
            row += count
        slots[row:] = self._padding_slot
        self._columns(size).copy_(staged(columns, torch.int32, self._buffer.device), non_blocking=True)

    def overwrite(self, size: int, slots: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        """Replaces the first tokens that were written with some that only the device knows."""
        self._columns(size)[:, : len(slots)] = torch.stack([slots, token_ids, positions])
        self._decodes_written = None

    def slots(self, size: int) -> Tensor:
        return self._columns(size)[0]

    def read(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Token ids, positions and slots."""
        columns = self._columns(size)
        slots, given = columns[0], columns[1:]
        known = torch.where(given == _ON_DEVICE, self._next_input.index_select(0, slots).T, given).contiguous()
        # Each in an allocation of its own: Triton compiles again for a pointer that is aligned differently.
        return known[0], known[1].clone(), slots
