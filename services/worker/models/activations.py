"""What one pipeline stage hands to the next: a layer's input, the residual, and perhaps an indexer's selection."""

from collections.abc import Callable

import torch
from torch import Tensor

from trunkline.common.models.specs import MlaSpec
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.stack import Stack

_ALIGNMENT = 512  # That of a separately allocated tensor, since Triton compiles again for other alignments.

Residual = Tensor | tuple[Tensor, ...]  # Several streams are a named tuple.


class ActivationBuffer:
    """A static buffer, which graphs can hold. A step's tensors lie together at its start, so they are one message."""

    def __init__(self, builder: Builder, stack: Stack, layer: int) -> None:
        """It holds what enters that layer."""
        x = torch.empty(1, builder.spec.hidden_size, dtype=builder.dtype, device="meta")
        residual = stack.last_join.empty_residual(x)
        self._residual_type: Callable[..., Residual] = type(residual)
        self._rows = [x, *_tensors(residual)]  # One token's part of each tensor.
        attention, _ = builder.spec.layers[layer]
        indexer = attention.indexer if isinstance(attention, MlaSpec) else None
        self._has_selection = bool(indexer and indexer.shared)
        if indexer and indexer.shared:
            self._rows.append(x.new_empty(1, indexer.top_k, dtype=torch.int32))
        self._token_shards = builder.sharding.token_shards
        size = sum(self._sizes(builder.limits.step_tokens))
        key = "activations", layer
        self.bytes = builder.shared(key, lambda: torch.zeros(size, dtype=torch.uint8, device=builder.device))

    def message(self, tokens: int) -> Tensor:
        """For a step of that many tokens, of which this rank may have a shard."""
        return self.bytes[: sum(self._sizes(-(-tokens // self._token_shards)))]

    def write(self, x: Tensor, residual: Residual, batch: Batch) -> None:
        selection = [batch.selection.entries] if self._has_selection and batch.selection else []
        for view, values in zip(self._views(len(x)), [x, *_tensors(residual), *selection], strict=True):
            view.copy_(values)

    def read(self, batch: Batch) -> tuple[Tensor, Residual]:
        x, *residual = self._views(len(batch.token_ids))
        if self._has_selection:
            batch.selection = Selection(residual.pop(), batch.positions)
        return x, residual[0] if len(residual) == 1 else self._residual_type(*residual)

    def _sizes(self, tokens: int) -> list[int]:
        return [-(-tokens * row.nbytes // _ALIGNMENT) * _ALIGNMENT for row in self._rows]

    def _views(self, tokens: int) -> list[Tensor]:
        parts = zip(self.bytes[: sum(sizes := self._sizes(tokens))].split(sizes), self._rows, strict=True)
        return [part[: tokens * row.nbytes].view(row.dtype).view(tokens, *row.shape[1:]) for part, row in parts]


def _tensors(residual: Residual) -> list[Tensor]:
    return [residual] if isinstance(residual, Tensor) else [*residual]
