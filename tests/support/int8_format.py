"""An example of a weight format without kernels: INT8 values, with a scale for each group of inputs."""

import torch

from tests.support import ranks
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.quantization import registry
from trunkline.worker.quantization.base import MatrixField, WeightFormat


class GroupedInt8(WeightFormat):
    kind = "int8"

    @classmethod
    def detect(cls, stated):
        return {"*": cls(stated.size("group_size"))} if stated.values.get("quant_method") == "int8" else {}

    def is_stored(self, weights, module):
        return weights.has(f"{module}.weight_step")

    def fields(self, shape, dtype, std):
        scales = MatrixField((*shape[:-1], shape[-1] // self.block), torch.float32, Dummy(std / 32))
        return {"values": MatrixField(shape, torch.int8, Dummy(std=32.0)), "scales": scales}

    def read(self, stored):
        stored.read("values", stored.weight_name, stored.rows, stored.inputs)
        stored.read("scales", f"{stored.module}.weight_step", stored.rows, stored.inputs.over(self.block))

    def dequantize(self, matrix, dtype, *, alternating=False):
        return (matrix.values * matrix.scales.repeat_interleave(self.block, 1)).to(dtype)


def generate_with_int8(*arguments):
    """For `ranks.on_ranks`, whose processes have their own registry."""
    registry.DETECTORS.append(GroupedInt8.detect)
    return ranks.generate(*arguments)
