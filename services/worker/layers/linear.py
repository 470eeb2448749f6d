"""Linear layers, and the dense MLP."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from trunkline.common.models.specs import SILU, MlpSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops import dense
from trunkline.worker.kernels.ops.moe import Activate, Activation
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.lora import Columns, LinearTarget, LoraScope, LoraSlotWeights
from trunkline.worker.parallel.communicator import Partial, Placement
from trunkline.worker.quantization.base import Matrix, StoredMatrix, WeightFormat
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN, Unquantized

# Dummy sublayers add little to the residual. Each token's embedding then decides its experts, which spreads them.
DUMMY_OUTPUT_SCALE = 0.05
MLP_MODULES = ("gate_proj", "up_proj", "down_proj")

Outputs = list[tuple[str, Shard]]  # Weight prefixes in the checkpoint, each with this rank's output shard.


def _load_matrix(
    builder: Builder,
    format: WeightFormat,
    inputs: Shard,
    outputs: Outputs,
    *,
    bias: bool = False,
    dummy_scale: float = 1.0,
    padding: int = 0,
) -> tuple[WeightFormat, Matrix]:
    """Declares one matrix that fuses the modules, and the shard loaders that fill all but its `padding` rows."""
    weights, ends = builder.weights, [*itertools.accumulate(rows.size for _, rows in outputs)]
    shards = [shard for shard in (inputs, *(rows for _, rows in outputs)) if shard.size < shard.total]
    edges = [*ends[:-1], *(edge for shard in shards for edge in (shard.start, shard.size))]
    format = format.sharded(edges, [inputs])
    adds_bias = bias and inputs.start == 0  # Ranks that split the inputs have their results summed.
    matrix = format.declare(weights, ends[-1] + padding, inputs.size, has_bias=adds_bias, dummy_scale=dummy_scale)

    def rows_of(start: int, end: int, field: str) -> Tensor:
        step = format.outputs_per_row(field)
        return getattr(matrix, field)[None, start // step : -(-end // step)]

    for (module, rows), end in zip(outputs, ends, strict=True):
        stored = StoredMatrix(weights, module, rows, inputs, functools.partial(rows_of, end - rows.size, end))
        format.read(stored)
        if adds_bias:
            stored.read("bias", f"{module}.bias", rows)
        elif bias:
            weights.expect(f"{module}.bias")
    return format, matrix


def load_matrix(builder: Builder, inputs: Shard, outputs: Outputs) -> tuple[WeightFormat, Matrix]:
    """A module's matrix for a batched GEMM, which takes FP8 or unquantised weights. Others are dequantised at load."""
    weights, [(module, rows)] = builder.weights, outputs
    first_loader = len(weights.loaders)
    format, matrix = _load_matrix(builder, builder.quantization.format_of(weights, module), inputs, outputs)
    if format.kind in (PLAIN, FP8):
        return format, matrix
    wide = Unquantized().declare(weights, rows.size, inputs.size)

    def dequantize(loaded: Matrix) -> tuple[Matrix]:
        wide.values.copy_(format.dequantize(loaded, builder.dtype))
        return (wide,)

    weights.packed(first_loader, dequantize, matrix)
    return Unquantized(), wide


class Gemm:
    def __init__(
        self,
        builder: Builder,
        format: WeightFormat,
        inputs: Shard,
        outputs: Outputs,
        *,
        out_dtype: torch.dtype | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        first_loader = len(builder.weights.loaders)
        format, matrix = _load_matrix(builder, format, inputs, outputs, **options)
        self._op = builder.op(
            dense.GemmOp,
            inputs=inputs.size,
            outputs=len(matrix.values),
            format=format,
            has_bias=matrix.bias is not None,
            out_dtype=out_dtype or builder.dtype,
            max_tokens=max_tokens,
        )
        self._packing = builder.weights.packed(first_loader, lambda loaded: (self._op.repack(loaded),), matrix)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(len(x), self._op.outputs, dtype=self._op.out_dtype)
        self._op(x, self._packing.packed[0], out)
        return out


def declare_lora(
    builder: Builder, inputs: Shard, outputs: Outputs, scope: LoraScope, **options: Any
) -> LoraSlotWeights | None:
    """None if adapters may change none of the modules. `options` are those of `Gemm`."""
    if not (limits := builder.limits.lora):
        return None
    columns, end = defaultdict(list), 0
    for module, rows in outputs:
        end += rows.size
        if path := builder.lora_path(module):
            columns[path].append(Columns(rows, slice(end - rows.size, end)))
    if not columns:
        return None
    gemm = builder.lora.declare(
        builder.weights, builder.op, inputs, scope, slots=limits.slots, rank=len(columns) * limits.rank, outputs=end,
        out_dtype=options.get("out_dtype", builder.dtype), max_tokens=options.get("max_tokens"),
    )  # fmt: skip
    for path, own in columns.items():
        builder.lora.linears.setdefault(path, []).append(LinearTarget(gemm, own))
    return gemm


class Linear:
    def __init__(
        self, builder: Builder, inputs: Shard, outputs: Outputs, *, quantizable: bool = True, **options: Any
    ) -> None:
        """Neighbouring modules of one format are fused into a GEMM. `options` are those of `Gemm`."""
        format_of = functools.partial(builder.quantization.format_of, builder.weights, quantizable=quantizable)
        runs = itertools.groupby(outputs, lambda output: format_of(output[0]))
        self._gemms = [Gemm(builder, format, inputs, list(run), **options) for format, run in runs]
        # In a decoder layer, only the GEMMs that see the experts' tokens have a limit of their own.
        scope = LoraScope.EXPERTS if options.get("max_tokens") else LoraScope.DENSE
        self._lora, self._lora_weights = builder.lora, declare_lora(builder, inputs, outputs, scope, **options)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(self._gemms) == 1:
            out = self._gemms[0](x, out)
        else:
            out = torch.cat([gemm(x) for gemm in self._gemms], dim=1, out=out)
        if self._lora_weights:
            self._lora.add_update(self._lora_weights, x, out)
        return out


class RowParallelLinear(Linear):
    """A sublayer's last GEMM. Each rank has a shard of its inputs, and so a partial sum of its result."""

    def __init__(self, builder: Builder, module: str, inputs: Shard, *, bias: bool = False) -> None:
        multiple = builder.quantization.format_of(builder.weights, module).input_multiple
        builder.sharding.tp_shard(inputs.total, "channels", multiple=multiple)
        super().__init__(builder, inputs, [(module, builder.hidden)], bias=bias, dummy_scale=DUMMY_OUTPUT_SCALE)
        self._communicator = builder.communicator

    def partial(self, x: Tensor) -> Partial:
        output = self._communicator.output(len(x))
        self(x, output.values)
        return output


class Mlp:
    placement = Placement.OWN

    def __init__(self, builder: Builder, spec: MlpSpec, name: str, modules: tuple[str, str, str] = MLP_MODULES) -> None:
        gate, up, down = (f"{name}.{module}" for module in modules)
        is_quantized = builder.quantization.format_of(builder.weights, down).kind != PLAIN
        shard = builder.sharding.mlp_dim(spec.dim, is_quantized=is_quantized)
        parts = [(gate, shard), (up, shard)]
        if builder.weights.has(f"{name}.gate_up_proj.weight"):  # transformers fuses the two for some families.
            halves = (Shard(2 * shard.total, first + shard.start, shard.size) for first in (0, shard.total))
            parts = [(f"{name}.gate_up_proj", half) for half in halves]
        activation = Activation(function=spec.activation)
        self._gate_up = Linear(builder, builder.hidden, parts[-activation.parts :], bias=spec.bias)
        self._activation: dense.SwiGlu | Activate
        if spec.activation == SILU:
            self._activation = builder.op(
                dense.SwiGlu, dim=shard.size, limit=spec.swiglu_limit, alpha=spec.swiglu_alpha, up_offset=spec.up_offset
            )
        else:
            self._activation = builder.op(Activate, dim=shard.size, activation=activation)
        self._down = RowParallelLinear(builder, down, shard, bias=spec.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        return self._down.partial(self._activation(self._gate_up(x)))

    def unreduced(self, x: Tensor) -> Tensor:
        """This rank's partial sum in a new tensor, for use as a shared expert."""
        return self._down(self._activation(self._gate_up(x)))
