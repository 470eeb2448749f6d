"""What a layer needs while it is being built."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.common.models.specs import ModelSpec
from trunkline.common.models.vision import ServedVision
from trunkline.worker.checkpoints.shard_loaders import copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights
from trunkline.worker.kernels.ops.base import OpT
from trunkline.worker.kernels.table import KernelTable
from trunkline.worker.layers.batch import Batch, PagedTensor
from trunkline.worker.layers.images import ImageTokens
from trunkline.worker.layers.lora import LoraLimits, LoraState, ModulePath, module_path
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.sharding import Sharding
from trunkline.worker.quantization.fp8 import E4M3
from trunkline.worker.quantization.registry import Quantization
from trunkline.worker.state import PagedState, RecurrentState


@dataclass(frozen=True)
class Limits:
    """The sizes that buffers and kernel checks must allow for, in one attention group."""

    context_length: int
    page_tokens: int
    sequences: int
    step_tokens: int
    expert_tokens: int  # Experts may see the tokens of every attention group.
    logit_rows: int  # The most tokens whose logits exist at once.
    kv_cache_dtype: str = "auto"
    converts_fp8: bool = False  # The device has instructions for it.
    mamba_ssm_dtype: str | None = None
    drafts: int = 0  # The most for each sequence in a step.
    draft_counts: tuple[int, ...] = ()  # A step's drafts are padded to the next of these.
    drafting_sequences: int = 0
    needs_draft_head: bool = False
    deterministic: bool = False
    lora: LoraLimits | None = None
    buffered: float = 0.0  # With HiSparse: the fraction of the sparse layers' entries that the device has room for.
    rebalances: bool = False
    redundant_experts: int = 0  # Slots for copies, in each MoE layer, over all ranks.

    @property
    def decode_tokens(self) -> int:
        return max(self.sequences, self.drafting_sequences * (1 + self.drafts))


class RecurrentDrafts(NamedTuple):
    """How to update recurrent state after a speculative step, for a runner that cannot use `Batch.commits` in time."""

    updates: Sequence[Tensor]  # [layers, the step's sequences, ...]. The next speculative step overwrites them.
    commit: Callable[[Mapping[str, PagedTensor], Tensor, Tensor], None]  # Takes the cache, slots and accepted counts.


@dataclass
class Builder:
    spec: ModelSpec
    weights: Weights
    quantization: Quantization
    kernels: KernelTable
    sharding: Sharding
    communicator: Communicator
    limits: Limits
    dtype: torch.dtype
    device: torch.device
    states: list[PagedState | RecurrentState] = field(default_factory=list)
    captures: list[tuple[str, int]] = field(default_factory=list)  # Each declaration's name and width.
    expert_bytes: list[int] = field(default_factory=list)  # Of this rank's routed experts, for each MoE layer.
    buffers: dict[Hashable, Tensor] = field(default_factory=dict)  # What `shared` has made.
    lora: LoraState = field(default_factory=LoraState)
    forward_pre_hooks: list[Callable[[Batch], None]] = field(default_factory=list)  # They get the layers' batch.
    stage_layers: range | None = None  # Those of one pipeline stage. By default the whole model is built.
    recurrent_drafts: RecurrentDrafts | None = None
    vision: ServedVision | None = None
    images: ImageTokens | None = field(default=None, init=False)  # A draft model's copy of the builder has none.

    @property
    def layers(self) -> range:
        return self.stage_layers or range(len(self.spec.layers))

    @property
    def is_last_stage(self) -> bool:
        return self.layers.stop == len(self.spec.layers)

    def layer_path(self, module: str) -> ModulePath | None:
        """None for a module outside the decoder's layers, such as one of an MTP head."""
        return path if (path := module_path(module)) and path.layer < len(self.spec.layers) else None

    def lora_path(self, module: str) -> ModulePath | None:
        """None unless adapters may change the module. They and the flags may give it transformers' name."""
        if not (self.limits.lora and (path := self.layer_path(module))):
            return None
        stored, renames = f".{path.name}.weight", self.weights.conversions.renames
        names = {stored, *(stored.replace(published, theirs, 1) for theirs, published in renames.items())}
        paths = [path._replace(name=name[1:].removesuffix(".weight")) for name in names]
        self.lora.stored_paths |= dict.fromkeys(paths, path)
        return path if self.lora.is_targeted(self.limits.lora, *(each.name for each in paths)) else None

    def op(self, kind: type[OpT], *, max_tokens: int | None = None, **shapes: Any) -> OpT:
        reference = kind(dtype=self.dtype, device=self.device, **shapes)
        return self.kernels.choose(reference, max_tokens or self.limits.step_tokens)

    @property
    def hidden(self) -> Shard:
        return Shard.whole(self.spec.hidden_size)

    @property
    def cache_dtype(self) -> torch.dtype:
        """The dtype of the KV cache."""
        if (flag := self.limits.kv_cache_dtype) != "auto":
            return E4M3 if flag == "fp8_e4m3" else torch.bfloat16
        return E4M3 if self.quantization.has_cache_scales and self.limits.converts_fp8 else self.dtype

    def norm_weights(self, modules: Sequence[str], dim: int) -> Tensor:
        """A float32 row for each RMSNorm: what it multiplies by, with the model's `norm_offset` added at load."""

        def load(row: Tensor, stored: Tensor) -> None:
            copy_stored(row, stored)
            row += self.spec.norm_offset

        rows = self.weights.declare(len(modules), dim, dummy=Dummy(1.0), dtype=torch.float32)
        for module, row in zip(modules, rows, strict=True):
            self.weights.read(f"{module}.weight", (Shard.whole(dim),), functools.partial(load, row))
        return rows

    def declare_state(self, kind: type[PagedState | RecurrentState], dtype: torch.dtype, **fields: Any) -> str:
        """Declares a tensor of the KV cache, and returns its name."""
        self.states.append(state := kind(dtype=str(dtype).removeprefix("torch."), value_bytes=dtype.itemsize, **fields))
        return state.name

    def declare_capture(self, name: str, width: int) -> int:
        """Gives a layer `width` values in each row of one of `CAPTURES`. Returns its index in the row."""
        assert dict(self.captures).get(name, width) == width, "every layer needs the same width"
        self.captures.append((name, width))
        return self.captures.count((name, width)) - 1

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """One tensor for all the layers that ask with this key."""
        if key not in self.buffers:
            self.buffers[key] = make().to(self.device)
        return self.buffers[key]

    def scratch(self, name: str, *shape: int) -> Tensor:
        """A large static buffer, uninitialised. It has no memory in a build whose weights have none."""
        self.buffers[name] = torch.empty(shape, dtype=self.dtype, device=self.weights.device)
        return self.buffers[name]

    def buffer(self, name: str, *row_shape: int) -> Tensor:
        """A static buffer with a row for each token, for values that pass into or out of a CUDA graph."""
        shape = (self.limits.step_tokens, *row_shape)
        return self.shared((name, shape), lambda: torch.zeros(shape, dtype=self.dtype, device=self.device))
