"""LoRA on MLA's kv_b_proj, in the absorbed form.

A head's update to its keys is applied to its query, and the update to its values to its output. Each head counts as an
expert, which has its own rows of lora_B and a copy of lora_A.
"""

from torch import Tensor

from trunkline.common.models.specs import MlaSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.lora import Columns, LinearTarget, LoraScope, LoraSlotWeights


class UpProjectionLora:
    def __init__(self, builder: Builder, spec: MlaSpec, module: str, heads: Shard) -> None:
        self._state, self._gemms = builder.lora, list[LoraSlotWeights]()
        if not (limits := builder.limits.lora) or not (path := builder.lora_path(module)):
            return
        rank, nope, rows = spec.kv_rank, spec.nope_dim, heads.times(spec.nope_dim + spec.value_dim)
        for inputs, outputs, place in ((nope, rank, slice(nope)), (rank, spec.value_dim, slice(nope, None))):
            gemm = builder.lora.declare(
                builder.weights, builder.op, Shard.whole(rank), LoraScope.EXPERTS, inputs=inputs, outputs=outputs,
                slots=limits.slots, rank=limits.rank, experts=heads.size, out_dtype=builder.dtype,
                max_tokens=builder.limits.step_tokens * heads.size,
            )  # fmt: skip
            target = LinearTarget(gemm, [Columns(rows, place)], by_head=True, is_swapped=not self._gemms)
            builder.lora.linears.setdefault(path, []).append(target)
            self._gemms.append(gemm)

    @property
    def is_active(self) -> bool:
        return bool(self._gemms) and self._state.scope is LoraScope.EXPERTS

    def add_to_query(self, q_nope: Tensor, latents: Tensor) -> None:
        self._add(0, q_nope, latents)

    def add_to_values(self, latents: Tensor, values: Tensor) -> None:
        self._add(1, latents, values)

    def _add(self, index: int, x: Tensor, out: Tensor) -> None:
        """Both are [tokens, heads, channels]."""
        if self.is_active:
            gemm = self._gemms[index]
            plan = self._state.plan_by_head(gemm.op)
            gemm.op(x.flatten(0, 1), plan, gemm.weights, out.view(-1, gemm.op.outputs))
