"""What the language model reads of images: their tokens' features, and multimodal RoPE (M-RoPE).

An image token is rotated by its row and column, and the text after an image resumes at a position below its index in
the sequence. The RoPE kernels know nothing of this: they get a row of the table for each token. For text that is its
index plus the sequence's offset. A chunk with image tokens has rows past the context, which are written for each step.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.layers.batch import Batch


class SlotRows(NamedTuple):
    """What to add to the positions of a slot's tokens, to get their rows of RoPE's table."""

    offset: int = 0
    chunk_end: int = 0  # The positions before this one take `chunk_offset` instead.
    chunk_offset: int = 0


class ImageTokens:
    def __init__(self, cos_sin: Tensor, context: int, section: tuple[int, ...], slots: int, features: Tensor) -> None:
        """`cos_sin` has rows past `context`. `features` is the encoder cache: [1 + deepstack, rows, hidden]."""
        self.features, self.first_chunk_row = features, context + 1
        self._cos_sin, self._context, device = cos_sin, context, cos_sin.device
        features[:, :1] = 0  # Text reads this row.
        pairs = cos_sin.shape[1] // 2
        axes = [pair % 3 if pair < 3 * section[pair % 3] else 0 for pair in range(pairs)]
        self._axes = np.array(axes * 2)  # What each channel follows: time, the row or the column.
        self._slots = torch.zeros(len(SlotRows._fields), slots, dtype=torch.int32, device=device)
        self._written: dict[int, SlotRows] = {}
        # The row of `features` for each of RoPE's rows from `context` on. That one stands for all those before it.
        self._feature_rows = torch.zeros(max(len(cos_sin) - context, 1), dtype=torch.int32, device=device)

    def write_slots(self, slots: dict[int, SlotRows]) -> None:
        """Text alone uploads nothing."""
        if changed := {slot: rows for slot, rows in slots.items() if rows != self._written.get(slot, SlotRows())}:
            self._written |= changed
            given = upload([(slot, *rows) for slot, rows in changed.items()], torch.int32, self._slots.device).T
            self._slots.index_copy_(1, given[0].long(), given[1:])

    def write_chunks(self, positions: np.ndarray, feature_rows: np.ndarray) -> None:
        """Fills the rows from `first_chunk_row` on. `positions` has each token's time, row and column."""
        count, device = len(positions), self._slots.device
        index = upload(positions, torch.int64, device)[:, upload(self._axes, torch.int64, device)]
        self._cos_sin[self.first_chunk_row :][:count] = self._cos_sin.gather(0, index)
        self._feature_rows[1 : 1 + count] = upload(feature_rows, torch.int32, device)

    def rope_rows(self, batch: Batch) -> Tensor:
        def compute() -> Tensor:
            if not batch.may_have_chunks:
                return batch.positions + self._slots[0].index_select(0, batch.slots)
            offset, chunk_end, chunk_offset = self._slots.index_select(1, batch.slots)
            return batch.positions + torch.where(batch.positions < chunk_end, chunk_offset, offset)

        return batch.once("RoPE's rows", compute)

    def embed(self, embedded: Tensor, residual: Tensor, batch: Batch) -> None:
        """Replaces the image tokens' embeddings. Those are partial sums, so the features go in the empty residual."""
        if batch.may_have_chunks:
            embedded.masked_fill_(self._rows(batch)[:, None] > 0, 0)
            self.add_features(0, residual, batch)

    def add_features(self, number: int, residual: Tensor, batch: Batch) -> None:
        if batch.may_have_chunks:
            residual += self.features[number].index_select(0, self._rows(batch))

    def _rows(self, batch: Batch) -> Tensor:
        def compute() -> Tensor:
            return self._feature_rows.index_select(0, (self.rope_rows(batch) - self._context).clamp(min=0))

        return batch.once("image features' rows", compute)
