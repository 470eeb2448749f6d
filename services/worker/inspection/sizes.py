"""The bytes of one rank, for any layout."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config, read_config
from trunkline.common.models.families import read_spec
from trunkline.common.models.report import RankSize
from trunkline.common.models.rope import RopeSpec
from trunkline.common.models.specs import ModelSpec, MoeSpec
from trunkline.common.models.vision import ServedVision
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import without_drafts
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.execution import memory
from trunkline.worker.execution.pipeline.split import split_layers, stage_bytes_by_layer, staged_states
from trunkline.worker.execution.resolve import DeviceTraits, requested_kernels, resolve
from trunkline.worker.execution.speculative.checkpoint import DraftCheckpoint, read_draft_checkpoint
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layers.builder import Builder, Limits
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.models.decoder import Decoder, build_model
from trunkline.worker.models.vision.checkpoint import served_vision
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.sharding import Sharding
from trunkline.worker.parallel.stage_link import SEND_BUFFERS
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.registry import Quantization, read_quantization
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.state import PagedState, RecurrentState, StateEntry

_META = torch.device("meta")
_COMMUNICATOR_BYTES = 1 << 30  # An allowance for NCCL's buffers.
# A worker measures a step's activations. Without a GPU, these allowances stand in: copies of the residual and logits.
_RESIDUAL_COPIES, _LOGIT_COPIES = 8, 4


class MetaBuild(NamedTuple):
    layout: ParallelLayout
    builder: Builder
    model: Decoder


class _MetaBuilder(Builder):
    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """RoPE's table would be computed on the CPU, which for a long context takes a second and a gigabyte."""
        if isinstance(key, RopeSpec):
            make = functools.partial(torch.empty, self.limits.context_length, key.dim, device=_META)
        return super().shared(key, make)


class _WithoutLoaders(Quantization):
    """Its formats declare their memory but no shard loaders, of which a large model's experts have 100,000."""

    def format_of(self, weights: Weights, module: str, *, quantizable: bool = True) -> WeightFormat:
        format = super().format_of(weights, module, quantizable=quantizable)
        return _without_read(cast(type, type(format)))(**vars(format))


@functools.cache
def _without_read(kind: type) -> type[WeightFormat]:
    return type(kind.__name__, (kind,), {"read": lambda self, stored: None})


@dataclasses.dataclass
class Sizer:
    settings: Settings
    config: Config
    spec: ModelSpec
    quantization: Quantization
    stored: dict[str, StoredTensor] | None
    traits: DeviceTraits
    room: memory.DeviceMemory  # Before any weight is loaded.
    draft: DraftCheckpoint | None = None
    vision: ServedVision | None = None
    # By the shards of heads and of entries. All else that a layout changes is the share of the experts.
    _builds: dict[tuple[int, int], MetaBuild] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        settings: Settings,
        folder: Path,
        stored: dict[str, StoredTensor] | None,
        traits: DeviceTraits,
        room: memory.DeviceMemory,
    ) -> "Sizer":
        """It has drafts only if a flag asks for them."""
        config = read_config(folder, json.loads(settings.json_model_override_args))
        spec, quantization = read_spec(config), read_quantization(folder, config, settings.quantization)
        settings = without_drafts(settings) if settings.drafts_are_optional else settings
        settings, draft = read_draft_checkpoint(settings, spec, download=False)
        vision = served_vision(settings, config, folder, stored)
        return cls(settings, config, spec, quantization, stored, traits, room, draft, vision)

    def __post_init__(self) -> None:
        own = self.quantization
        self._without_loaders = _WithoutLoaders(own.rules, own.skipped, own.has_cache_scales)

    def resolve(self, layout: ParallelLayout) -> tuple[Settings, Limits]:
        settings = dataclasses.replace(self.settings, pp_size=layout.pp)
        return resolve(settings, self.config, self.spec.max_context, self.traits, layout)

    def build(self, layout: ParallelLayout, *, with_loaders: bool = False, layers: range | None = None) -> MetaBuild:
        """The first rank's shard. The build succeeds even if the layout does not divide the model."""
        settings, limits = self.resolve(layout)
        dtype, kernels = getattr(torch, settings.dtype), KernelTable(requested_kernels(settings), CrashGuard())
        quantization = self.quantization if with_loaders else self._without_loaders
        parts = Weights(self.stored, dtype, _META), quantization, kernels, Sharding(RankInfo(layout))
        communicator, vision = Communicator(RankInfo(), _META, 1), self.vision
        builder = _MetaBuilder(
            self.spec, *parts, communicator, limits, dtype, _META, stage_layers=layers, vision=vision
        )
        build = MetaBuild(layout, builder, build_model(builder))
        if self.draft:
            self.draft.attach(build.model)
        if builder.sharding.allows(layout) and not layers:
            self._builds[layout.attn_tp, layout.dcp] = build
        return build

    def size(self, layout: ParallelLayout) -> RankSize:
        built_for, builder, model = self._builds.get((layout.attn_tp, layout.dcp)) or self.build(layout)
        settings, limits = self.resolve(layout)
        tower_bytes = model.tower.weight_bytes if model.tower else 0
        others = builder.weights.bytes - builder.weights.draft_head_bytes - tower_bytes
        others -= sum(builder.expert_bytes[: len(model.expert_layers)])
        wanted, built = map(builder.sharding.expert_share, (layout, built_for))
        experts = [int(size * wanted / built) for size in builder.expert_bytes]
        stages, weight_bytes = _split(model, layout.pp, experts)
        step_bytes = _step_bytes(self.spec, limits, layout, builder.dtype.itemsize)
        held = sum(each.nbytes for each in builder.buffers.values())
        held += _COMMUNICATOR_BYTES if self.room.is_gpu and layout.ranks > 1 else 0
        if layout.pp > 1:  # The activations that enter and leave, and the copies that are being sent.
            held += (2 + SEND_BUFFERS) * limits.step_tokens * self.spec.stage_values * builder.dtype.itemsize
        if self.room.is_gpu and layout.all_to_all and layout.tp > 1:  # A row for each token, and one for its result.
            held += 2 * limits.expert_tokens * self.spec.hidden_size * builder.dtype.itemsize
        states = [state for state in builder.states if not state.is_draft]
        size = RankSize(
            tp=layout.tp,
            ep=layout.ep,
            attn_dp=layout.attn_dp,
            attn_cp=layout.attn_cp,
            dcp=layout.dcp,
            pp=layout.pp,
            weight_bytes=weight_bytes,
            expert_bytes=sum(experts[: len(model.expert_layers)]) // layout.pp,  # The rest are the draft head's.
            dense_bytes=(others - (0 if self.spec.tied_embeddings else model.embed_head.embedding_bytes)) // layout.pp,
            cache_scale=_cache_scale([state for state in states if isinstance(state, PagedState)], layout),
            state_bytes=sum(state.bytes for state in states if isinstance(state, RecurrentState)) // layout.pp,
            working_bytes=held + memory.working_bytes(self.room, step_bytes),
            chunk_tokens=settings.chunked_prefill_size or 0,
            drafts=settings.drafts,
        )
        left = self.room._replace(free=self.room.free - (weight_bytes + held) * self.room.ranks)
        try:
            memory.require_room_for_weights(self.room, weight_bytes, settings)
            budget = memory.cache_budget(left, weight_bytes, step_bytes, settings)
            cache = size_cache(staged_states(model, stages), budget, settings, self.settings.context_length)
        except StartupError as error:
            return replace(size, shortage=str(error))
        return replace(
            size,
            cache_bytes=cache.device_bytes,
            cache_tokens=cache.token_capacity,
            max_sequence_length=cache.max_sequence_length,
            max_running=cache.max_running,
        )

    def fitting(self, gpus: int, rules: Sharding, whole_bytes: int) -> Iterator[RankSize]:
        """`whole_bytes` is at most the model's weights. It spares the builds of layouts that cannot hold them."""
        has_experts = any(isinstance(mlp, MoeSpec) for _, mlp in self.spec.layers)
        shapes = [(tp, pp) for tp in _divisors(gpus) for pp in _divisors(gpus // tp) if pp <= len(self.spec.layers)]
        shapes = [(tp, pp) for tp, pp in shapes if pp == 1 or not self.draft]
        for tp, pp in shapes:
            splits = _divisors(tp) if has_experts else [1]
            for layout in (ParallelLayout(tp, ep, attn_dp, pp=pp) for attn_dp in splits for ep in splits):
                is_possible = whole_bytes < layout.ranks * self.room.free and rules.allows(layout)
                if is_possible and not (size := self.size(layout)).shortage:
                    yield size


def _split(model: Decoder, stages: int, expert_bytes: list[int]) -> tuple[list[range], int]:
    """The stages' layers and the largest one's bytes, with those bytes of experts in place of the ones built."""
    sizes = stage_bytes_by_layer(model, stages)
    layers = itertools.chain((moe.layer for moe in model.expert_layers), itertools.repeat(-1))  # Then the draft head's.
    for layer, built, wanted in zip(layers, model.builder.expert_bytes, expert_bytes, strict=False):
        sizes[layer] += wanted - built
    split = split_layers(sizes, stages, model.deepstack_layers)
    return split, max(sum(sizes[layer] for layer in own) for own in split)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _step_bytes(spec: ModelSpec, limits: Limits, layout: ParallelLayout, value_bytes: int) -> int:
    streams = spec.hyper_connection.streams if spec.hyper_connection else 1
    mlp = max(
        limits.expert_tokens
        * mlp.top_k
        * ((mlp.latent_dim or spec.hidden_size) * (3 if mlp.output_eps else 1) + mlp.dim // layout.expert_tp)
        if isinstance(mlp, MoeSpec)
        else limits.step_tokens * 3 * mlp.dim // layout.attn_tp
        for _, mlp in spec.layers
        if mlp
    )
    residuals = limits.step_tokens * (_RESIDUAL_COPIES + streams) * spec.hidden_size
    return (mlp + residuals) * value_bytes + _LOGIT_COPIES * limits.logit_rows * spec.vocab_size * 4


def _cache_scale(states: list[PagedState], layout: ParallelLayout) -> float:
    """Windows count only where there is nothing else: they may hold state that attention does not read."""
    states = [state for state in states if state.window is None] or states
    whole = sum(math.prod(each.shape) * _shards(each, layout) / each.compress_ratio for each in states)
    return sum(each.bytes / each.row_tokens for each in states) / (2 * whole) if states else 0


def _shards(state: StateEntry, layout: ParallelLayout) -> float:
    if state.shard_axis is None:
        return 1
    return state.shard_total / state.shape[state.shard_axis] if state.shard_total else layout.attn_tp
