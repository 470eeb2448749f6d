"""LoRA on a layer's routed experts."""

import functools

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.lora.experts import LoraExperts
from trunkline.worker.kernels.ops.lora.update import LoraPlan
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, Experts, ExpertUpdates
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import MLP_MODULES
from trunkline.worker.layers.lora import AUTO_MODULES, EXPERTS, ExpertTarget, LoraScope, module_path
from trunkline.worker.layers.moe.weights import AlternatingExperts, ExpertStorage
from trunkline.worker.parallel.all_to_all.base import Routing
from trunkline.worker.quantization.base import Matrix

_AUTO_FRACTION = 0.1  # By default, the slots may have this many parameters for each of the experts' own.


def has_expert_lora(builder: Builder, storage: ExpertStorage, hidden: int, dim: int) -> bool:
    limits = builder.limits.lora
    if not limits or limits.not_on_experts or not builder.layer_path(storage.sample_modules[0]):
        return False
    slot_parameters = limits.slots * limits.rank * (3 * hidden + 5 * dim)
    if limits.modules == (AUTO_MODULES,) and slot_parameters > _AUTO_FRACTION * 3 * hidden * dim:
        return False
    return builder.lora.is_targeted(limits, EXPERTS, *MLP_MODULES)


class ExpertLora:
    def __init__(
        self, builder: Builder, base: Experts, storage: ExpertStorage, experts: Shard, dim: Shard, routing: Routing
    ) -> None:
        limits, path, tokens = builder.limits.lora, module_path(storage.sample_modules[0]), builder.limits.expert_tokens
        assert limits and path
        self._state, self._first, self._tags = builder.lora, experts.start, limits.slots + 1
        self._experts = builder.kernels.choose(base.as_kernel(LoraExperts), tokens)
        if type(self._experts).repack is not type(base).repack:
            raise StartupError(
                f"LoRA on experts cannot read the weights' layout of their kernel, {type(base).__name__}. Use the "
                "default kernel, or leave the experts out of --lora-target-modules"
            )
        declare = functools.partial(
            builder.lora.declare, builder.weights, builder.op, scope=LoraScope.EXPERTS, slots=limits.slots,
            experts=experts.size, top_k=base.top_k, out_dtype=builder.dtype, max_tokens=tokens,
        )  # fmt: skip
        parts, hidden = base.activation.parts, Shard.whole(base.hidden)
        self._gate_up = declare(hidden, rank=parts * limits.rank, outputs=parts * dim.size, overwrites=True)
        self._down = declare(dim, rank=limits.rank, outputs=hidden.size, gathers=True)
        builder.expert_bytes[-1] += sum(each.nbytes for gemm in (self._gate_up, self._down) for each in gemm.weights)
        is_transposed = isinstance(storage, AlternatingExperts)
        builder.lora.experts[path.layer] = ExpertTarget(self._gate_up, self._down, experts, is_transposed)
        self._tagged_routing = None
        if builder.communicator.dispatches:
            if experts.total * self._tags > (most := torch.iinfo(EXPERT_ID_DTYPE).max):
                raise StartupError(
                    f"With an all-to-all and LoRA on experts, --max-loras-per-batch can be at most "
                    f"{most // experts.total - 1}"
                )
            tagged = routing._replace(experts=experts.total * self._tags)
            self._tagged_routing = builder.communicator.declare_routing(tagged)

    @property
    def is_active(self) -> bool:
        return LoraScope.EXPERTS in self._state.plans

    def to_dispatch(self, routing: Routing, ids: Tensor) -> tuple[Routing, Tensor]:
        """In an all-to-all, a token's slot travels in its experts' ids, as if each expert had a copy for each slot."""
        if not self._tagged_routing:
            return routing, ids
        tagged = ids * self._tags + (self._state.plans[LoraScope.EXPERTS].keys[:, None] + 1).to(ids.dtype)
        return self._tagged_routing, torch.where(ids < 0, ids, tagged)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor) -> None:
        slots = self._state.plans[LoraScope.EXPERTS].keys
        if self._tagged_routing:
            slots = (ids.clamp(min=0) % self._tags).amax(1).int() - 1
            ids = ids.div(self._tags, rounding_mode="floor")
        op = self._gate_up.op
        plan = LoraPlan(op.expert_keys(slots, ids, self._first))
        op.groups(plan)
        op(x, plan, self._gate_up.weights, gate_up_update := x.new_empty(ids.numel(), op.outputs))

        def add_down(inner: Tensor, rows: Tensor, partials: Tensor) -> None:
            self._down.op(inner, plan, self._down.weights, partials, rows)

        updates = ExpertUpdates(plan.keys, gate_up_update, add_down)
        self._experts.updated(x, ids, weights, self._first, gate_up, down, out, updates=updates)
