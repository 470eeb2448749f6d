"""Linear layers, and the dense feed-forward block."""

import functools
import itertools
import math

import torch
from torch import Tensor

from trunkline.worker.checkpoints.quantization import FP8
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops import dense
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.matrices import (
    Stored,
    declare_matrix,
    format_for,
    input_multiple,
    read_matrix,
    stored_kind,
)
from trunkline.worker.parallel.communicator import Partial, Placement

# Dummy sublayers add little to the residual. Each token's embedding then decides its experts, which spreads them.
DUMMY_OUTPUT_GAIN = 0.05


class Linear:
    def __init__(
        self,
        builder: Builder,
        inputs: Shard,
        outputs: list[tuple[str, Shard]],
        *,
        bias: bool = False,
        quantizable: bool = True,
        out_dtype: torch.dtype | None = None,
        most_tokens: int | None = None,
        dummy_gain: float = 1.0,
    ) -> None:
        """`outputs` gives stored modules, each with the rows that this rank holds. They join into one product.

        `quantizable` is False for what publishers leave wide, such as routers.
        """
        ends = [*itertools.accumulate(rows.size for _, rows in outputs)]
        cuts = [inputs, *(rows for _, rows in outputs)]
        edges = [*ends[:-1], *(edge for cut in cuts if cut.size < cut.total for edge in (cut.start, cut.size))]
        format = format_for(stored_kind(builder, dict(outputs), quantizable=quantizable), edges)
        adds_bias = bias and inputs.start == 0  # Ranks that share the inputs have their results summed.
        self._matrix = declare_matrix(builder, format, ends[-1], inputs.size, has_bias=adds_bias, dummy_gain=dummy_gain)
        first_read = len(builder.weights.reads)
        for (module, rows), end in zip(outputs, ends, strict=True):
            target = functools.partial(self._rows_of, end - rows.size, end)
            read_matrix(builder, format, Stored(module, rows, inputs), target)
            if adds_bias:
                builder.weights.read_into(target("bias")[0], f"{module}.bias", rows)
            elif bias:
                builder.weights.expect(f"{module}.bias")
        self._op = builder.op(
            dense.GemmOp,
            inputs=inputs.size,
            outputs=ends[-1],
            format=format,
            has_bias=adds_bias,
            out_dtype=out_dtype or builder.dtype,
            most_tokens=most_tokens,
        )
        self._packing = builder.weights.packed(first_read, lambda matrix: (self._op.repack(matrix),), self._matrix)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(len(x), self._op.outputs, dtype=self._op.out_dtype)
        self._op(x, self._packing.live[0], out)
        return out

    def _rows_of(self, start: int, end: int, field: str) -> Tensor:
        """As a stack of one matrix."""
        format = self._op.format if field == "scales" else None
        block = format.block if format and format.kind == FP8 else 1
        return getattr(self._matrix, field)[None, start // block : -(-end // block)]


class OutputLinear(Linear):
    """A sublayer's last product. Each rank has some of its inputs, and so one term of its result."""

    def __init__(self, builder: Builder, module: str, inputs: Shard, hidden: int, *, bias: bool = False) -> None:
        builder.shares.dense(inputs.total, "channels", multiple=input_multiple(stored_kind(builder, [module])))
        super().__init__(builder, inputs, [(module, Shard.whole(hidden))], bias=bias, dummy_gain=DUMMY_OUTPUT_GAIN)
        self._communicator = builder.communicator

    def partial(self, x: Tensor) -> Partial:
        output = self._communicator.output(len(x))
        self(x, output.values)
        return output


class FeedForward:
    placement = Placement.OWN

    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden: int,
        width: int,
        *,
        bias: bool = False,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        limit: float = math.inf,
    ) -> None:
        share = builder.shares.dense(width, "feed-forward channels")
        halves = [(f"{name}.{part}", share) for part in parts[:2]]
        self._gate_up = Linear(builder, Shard.whole(hidden), halves, bias=bias)
        self._activation = builder.op(dense.SwiGlu, width=share.size, limit=limit)
        self._down = OutputLinear(builder, f"{name}.{parts[2]}", share, hidden, bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        return self._down.partial(self._activation(self._gate_up(x)))

    def term(self, x: Tensor) -> Tensor:
        """This rank's term, in memory of its own: a shared expert's is added to the routed experts'."""
        return self._down(self._activation(self._gate_up(x)))

    def add_term(self, x: Tensor, term: Tensor, total: Tensor) -> None:
        """As a shared expert without a gate."""
        total += term
