"""Weights in the model's dtype."""

from typing import Any

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat

PLAIN = "plain"


class Unquantized(WeightFormat):
    kind = PLAIN

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        return {"values": MatrixField(shape, dtype, Dummy(std=std))}

    def read(self, stored: StoredMatrix) -> None:
        # A few matrices are bare parameters, not a module's weight.
        stored.read("values", stored.name(".weight", ""), stored.rows, stored.inputs)

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        return matrix.values.to(dtype)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        return random.normal(*field.shape, dtype=dtype, std=std)
