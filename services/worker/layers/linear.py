"""Linear layers, and the dense feed-forward block."""

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops import dense
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder

# Dummy sublayers add little to the residual. Each token's embedding then decides its experts, which spreads them.
DUMMY_OUTPUT_GAIN = 0.05


class Linear:
    def __init__(
        self,
        builder: Builder,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        out_dtype: torch.dtype | None = None,
        dummy_gain: float = 1.0,
    ) -> None:
        """`outputs` gives the width of each stored module. Several are joined into one product."""
        weights, width = builder.weights, sum(outputs.values())
        self._weight = weights.declare(width, inputs, dummy=Dummy(std=dummy_gain * inputs**-0.5))
        self._bias = weights.declare(width, dummy=Dummy()) if bias else None
        for suffix, joined in (("weight", self._weight), ("bias", self._bias)):
            if joined is not None:
                for module, part in zip(outputs, joined.split([*outputs.values()]), strict=True):
                    weights.read_into(part, f"{module}.{suffix}")
        self._op = builder.op(
            dense.Linear, inputs=inputs, outputs=width, has_bias=bias, out_dtype=out_dtype or builder.dtype
        )

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._op.outputs, dtype=self._op.out_dtype)
        self._op(x, self._weight, self._bias, out)
        return out


class FeedForward:
    def __init__(self, builder: Builder, name: str, hidden: int, width: int, *, bias: bool = False) -> None:
        self._gate_up = Linear(builder, hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, bias=bias)
        self._activation = builder.op(dense.SwiGlu, width=width)
        self._down = Linear(builder, width, {f"{name}.down_proj": hidden}, bias=bias, dummy_gain=DUMMY_OUTPUT_GAIN)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._activation(self._gate_up(x)))
