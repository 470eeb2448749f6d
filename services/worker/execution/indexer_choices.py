"""The indexers' choices for the tokens that ask for them, in buffers that graphs can hold."""

import torch
from torch import Tensor

from trunkline.worker.kernels.host_copy import download, staged
from trunkline.worker.layers.batch import KeptChoices
from trunkline.worker.layers.builder import Limits
from trunkline.worker.step import indexer_rows_per_step


class IndexerChoices:
    def __init__(self, row_shape: tuple[int, ...], limits: Limits, device: torch.device) -> None:
        """`row_shape` is empty unless requests may ask."""
        layers, top_k = row_shape or (0, 0)
        rows = min(indexer_rows_per_step(row_shape) + limits.decode_tokens, limits.step_tokens) if row_shape else 0
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self._rows = torch.empty(layers, rows, top_k, dtype=torch.int32, device=device)
        self._asking: list[int] = []

    def write(self, tokens: list[int]) -> None:
        """A graph gathers a fixed number of rows. Those that nobody wants come from the first token."""
        if tokens != self._asking:
            padded = tokens + [0] * (len(self._asking) - len(tokens))
            self._tokens[: len(padded)].copy_(staged(padded, torch.int64, self._tokens.device), non_blocking=True)
            self._asking = tokens

    def read(self, size: int) -> KeptChoices | None:
        return KeptChoices(self._tokens[:size], self._rows[:, :size]) if len(self._tokens) else None

    def download(self) -> Tensor | None:
        return download(self._rows[:, : len(self._asking)].transpose(0, 1).contiguous()) if self._asking else None
