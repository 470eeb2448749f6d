"""A rank's LoRA adapters. All are in host memory, and the scheduler says which of them the GPU's slots hold."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from trunkline.common.errors import StartupError
from trunkline.worker.execution.control_ops import ControlResult, LoadLora, LoraChange
from trunkline.worker.execution.lora.host import HostAdapter, read_host_adapter
from trunkline.worker.kernels.host_copy import staged
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.lora import LoraScope, LoraSlotWeights
from trunkline.worker.step import NewSequence, StepPlan

log = logging.getLogger(__name__)


class Adapters:
    def __init__(self, builder: Builder) -> None:
        limits, rank_info = builder.limits, builder.communicator.rank_info
        assert limits.lora
        self._builder, self._group = builder, rank_info.attention_group
        self._loaded: dict[str, HostAdapter] = {}  # The control thread adds and removes them.
        self._held = [""] * limits.lora.slots  # The id in each slot.
        self._filled: list[set[LoraSlotWeights]] = [set() for _ in self._held]  # Where each slot's rank is not 0.
        # By sequence slot: this group's adapter slots, and every group's scopes. The last entry is for padding.
        self._slots = np.full(limits.sequences + 1, -1, np.int32)
        self._scopes = np.zeros((rank_info.layout.attn_dp, limits.sequences + 1), np.int8)
        self._device_slots = torch.tensor(self._slots, device=builder.device)
        self._least_scope = LoraScope.NONE
        begin = functools.partial(builder.lora.begin_pass, self._device_slots, builder.communicator.for_experts)
        builder.forward_pre_hooks.append(begin)

    def change(self, op: LoraChange) -> ControlResult:
        """For the control thread, while steps run."""
        if not isinstance(op, LoadLora):
            self._loaded.pop(op.id, None)
        elif op.id not in self._loaded:
            try:
                self._loaded[op.id] = read_host_adapter(Path(op.folder), self._builder)
            except StartupError as error:
                return ControlResult(str(error))
            except Exception as error:  # Such as a lack of pinned memory. Nothing has changed, so the rank goes on.
                log.debug("Loading %s failed", op.folder, exc_info=True)
                return ControlResult(f"Cannot load {op.folder}: {' '.join(str(error).split())[:300]}")
        return ControlResult()

    def before_step(self, plans: list[StepPlan]) -> None:
        """Every rank fills the slots for all groups' sequences, since its experts may see their tokens."""
        for group, plan in enumerate(plans):
            for each in plan.admissions:
                self._scopes[group, each.slot] = self._fill(each) if each.lora_id else LoraScope.NONE
        if changed := [each for each in plans[self._group].admissions if self._slots[each.slot] != each.lora_slot]:
            self._slots[[each.slot for each in changed]] = [each.lora_slot for each in changed]
            self._device_slots.copy_(staged(self._slots, torch.int32, self._builder.device), non_blocking=True)
        scope = self._least_scope
        for scopes, plan in zip(self._scopes, plans, strict=True) if self._scopes.any() else ():
            running = plan.decode_slots + [chunk.slot for chunk in plan.chunks]
            scope = max(scope, LoraScope(scopes[running].max(initial=0)))
        self._builder.lora.scope = scope

    def each_scope(self) -> Iterator[None]:
        """For warming up: steps have each scope in turn. A pipeline's stages must all run the same number of steps."""
        for scope in reversed(LoraScope):
            self._least_scope = scope
            yield

    def _fill(self, sequence: NewSequence) -> LoraScope:
        """The copies are queued behind the earlier steps, which may still read the slot."""
        slot = sequence.lora_slot
        if self._held[slot] != sequence.lora_id:
            adapter = self._loaded[sequence.lora_id]
            for gemm in self._filled[slot] - adapter.keys():
                gemm.weights.ranks[slot].zero_()
            for gemm, (a, b) in adapter.items():
                gemm.weights.a[slot, :, : a.shape[1]].copy_(a, non_blocking=True)
                gemm.weights.b[slot, :, : b.shape[1]].copy_(b, non_blocking=True)
                gemm.weights.ranks[slot].fill_(a.shape[1])
            self._held[slot], self._filled[slot] = sequence.lora_id, set(adapter)
        return max((gemm.scope for gemm in self._filled[slot]), default=LoraScope.NONE)
