"""Loads a model onto a device: chooses kernels, reads weights, allocates the KV cache and captures CUDA graphs."""

import functools
import json
import logging
import math
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.models.config import read_config, read_generation_config, sampling_defaults
from trunkline.common.models.families import read_spec
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.execution import memory, profiler
from trunkline.worker.execution.captures import enabled_captures, stage_captures
from trunkline.worker.execution.control_ops import CheckWeights, Commit, ControlResult, LoraChange, RankOp, SetReleased
from trunkline.worker.execution.determinism import DeterminismCheck, numerics
from trunkline.worker.execution.graphs import decode_sizes, gc_paused, mixed_sizes
from trunkline.worker.execution.images import ImageRunner, image_limits
from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.execution.kv_transfer.copier import KVCopier
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack
from trunkline.worker.execution.lora.adapters import Adapters
from trunkline.worker.execution.lora.settings import require_lora_targets
from trunkline.worker.execution.memory_saver import CACHE, WEIGHTS, MemorySaver
from trunkline.worker.execution.model_runner import ModelRunner
from trunkline.worker.execution.pipeline.runners import NoSampler, stage_runner
from trunkline.worker.execution.pipeline.split import split_layers, stage_bytes_by_layer, staged_states
from trunkline.worker.execution.rebalancing.rebalancer import make_rebalancer
from trunkline.worker.execution.resolve import (
    pick_device,
    ranks_sharing_memory,
    requested_kernels,
    require_divisible_context,
    require_draft_head,
    require_sparse_attention,
    resolve,
    traits_of,
)
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampling.sampler import Sampler
from trunkline.worker.execution.speculative.checkpoint import read_draft_checkpoint
from trunkline.worker.execution.speculative.runner import DraftingRunner
from trunkline.worker.execution.tiers.checkpoint_digest import CheckpointDigest
from trunkline.worker.execution.tiers.files import PageFiles
from trunkline.worker.execution.tiers.mover import TierMover
from trunkline.worker.execution.warmup import warmup_step
from trunkline.worker.execution.weight_updater import WeightUpdater
from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.kernels.invariance import InvariantTable
from trunkline.worker.kernels.ops.sampling import SampleOp
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layout import RankInfo
from trunkline.worker.models.decoder import Decoder, build_model
from trunkline.worker.models.vision.checkpoint import served_vision
from trunkline.worker.parallel.all_to_all.deepep import require_deepep
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.group import all_ranks_agree, min_over_ranks, same_on_all_ranks
from trunkline.worker.parallel.sharding import Sharding
from trunkline.worker.parallel.stage_link import StageLink
from trunkline.worker.quantization.registry import read_quantization
from trunkline.worker.state import PagedState, Pool
from trunkline.worker.step import Drafts, ModelMetadata, StepPlan, StepResult, TokenMasks

log = logging.getLogger(__name__)


class LoadedModel:
    """One rank's shard of a model. Every rank of a replica makes the same calls, in the same order."""

    def __init__(self, settings: Settings, guard: CrashGuard | None = None, rank_info: RankInfo | None = None) -> None:
        started, dummy = time.monotonic(), settings.load_format == "dummy"
        self.rank_info = rank_info = rank_info or RankInfo()
        folder = locate(settings.model_path, settings.revision, weights=not dummy)
        config = read_config(folder, json.loads(settings.json_model_override_args))
        spec, quantization = read_spec(config), read_quantization(folder, config, settings.quantization)
        require_divisible_context(spec, rank_info.layout)
        require_sparse_attention(spec, settings)
        settings, draft = read_draft_checkpoint(settings, spec, download=True)
        self._device = device = pick_device(settings, rank_info)
        self._ranks_sharing_memory = ranks_sharing_memory(settings, device)
        if device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // self._ranks_sharing_memory, 1))
        settings, limits = resolve(settings, config, spec.max_context, traits_of(device), rank_info.layout)
        self.settings, self._limits = settings, limits
        resolved = f"--device {settings.device}, --dtype {settings.dtype}, chunks of {settings.chunked_prefill_size}"
        if not same_on_all_ranks(f"{resolved} {limits}"):
            raise StartupError(f"The nodes' machines lead to different defaults; here: {resolved}. Give those flags")
        if settings.moe_a2a_backend == "deepep" and rank_info.layout.tp > 1:
            require_deepep(device.type, settings.dtype, spec.hidden_size)
        if limits.deterministic:
            self._kernels: KernelTable = InvariantTable(guard or CrashGuard())
        else:
            self._kernels = KernelTable(requested_kernels(settings), guard or CrashGuard())
        self._communicator = Communicator(rank_info, device, settings.dist_timeout, ordered=limits.deterministic)
        self._kv_copier = KVCopier(settings, device) if settings.transfers_kv else None
        stored, dtype = None if dummy else list_tensors(folder), getattr(torch, settings.dtype)
        self._checkpoint = CheckpointDigest(folder, stored or {}) if settings.hicache_storage_dir else None
        vision = served_vision(settings, config, folder, stored)

        def build_layers(on: torch.device, kernels: KernelTable, rank: RankInfo, layers: range | None) -> Decoder:
            parts = Weights(stored, dtype, on), quantization, kernels, Sharding(rank), self._communicator
            builder = Builder(spec, *parts, limits, dtype, device, stage_layers=layers, vision=vision)
            model = build_model(builder)
            if builder.is_last_stage:
                require_draft_head(settings, limits, model.draft_head)
            if draft:
                draft.attach(model)
            builder.sharding.verify()
            if len(builder.layers) == len(spec.layers):
                require_lora_targets(builder)
            return model

        whole, stages, layout = None, [range(len(spec.layers))], rank_info.layout
        if layout.pp > 1:
            with gc_paused():  # Every rank sizes the same shard, so that all divide the layers alike.
                whole = build_layers(torch.device("meta"), KernelTable({}, CrashGuard()), RankInfo(layout), None)
            stages = split_layers(stage_bytes_by_layer(whole, layout.pp), layout.pp, whole.deepstack_layers)
            own = stages[rank_info.stage]
            log.info("Stage %d has layers %d to %d", rank_info.stage, own.start, own.stop - 1)

        def build(weight_device: torch.device) -> tuple[Builder, Decoder, SampleOp | None]:
            model = build_layers(weight_device, self._kernels, rank_info, stages[rank_info.stage])
            if whole:
                model.builder.weights.expect_like(whole.builder.weights)
            if not (builder := model.builder).is_last_stage:
                return builder, model, None
            return builder, model, builder.op(SampleOp, vocab_size=model.embed_head.size, max_tokens=limits.sequences)

        # A first build on the meta device shows what is needed, so that kernels are checked while the device is empty.
        with gc_paused():  # A build makes millions of objects, and collections would take most of its time.
            meta = build(torch.device("meta"))[0].weights
            meta.verify()
        memory.require_room_for_weights(memory.device_memory(device, self._ranks_sharing_memory), meta.bytes, settings)
        self._kernels.select(all_ranks_agree if layout.ranks > 1 else None)
        if limits.drafts and settings.drafts_are_optional and device.type == "cuda" and not self._kernels.graph_safe:
            raise StartupError("A chosen kernel rules out CUDA graphs")  # Perhaps only one that drafts need.
        checked = time.monotonic()
        self.memory_saver = MemorySaver(settings.enable_memory_saver, device)
        with self.memory_saver.region(WEIGHTS), gc_paused():
            builder, self._model, sample = build(device)
            builder.weights.load()
        self.weights, self.meta_weights = builder.weights, meta  # These four are for weight updates.
        self.config, self.quantization = config, quantization
        log.info(
            "Checked kernels in %.1f s, and loaded %.2f GB of weights for %s on %s in %.1f s",
            *(checked - started, meta.bytes / 1e9, settings.dtype, device, time.monotonic() - checked),
        )
        self._mixed_sizes = mixed_sizes(limits, rank_info.layout.all_to_all) if device.type == "cuda" else []
        graph_tokens = max([limits.decode_tokens, *self._mixed_sizes])
        logits = limits.logit_rows, self._model.embed_head.rows
        self._communicator.open(settings, self._model.add_norm, limits.step_tokens, graph_tokens, logits)
        self._rebalancer = make_rebalancer(self._model, settings)
        self._adapters = Adapters(builder) if limits.lora else None
        self._images = ImageRunner(self._model, builder.images) if builder.images else None

        self._link = StageLink(rank_info, device, settings.dist_timeout) if whole else None
        if self._link and self._model.leaving:
            self._link.reserve(self._model.leaving.bytes)

        self._sampler = Sampler(sample, limits.sequences + 1) if sample else NoSampler(limits.sequences + 1, device)
        whole = whole or self._model
        captures = enabled_captures(settings, whole.builder, whole)
        self.states = staged_states(whole, stages) + [
            PagedState(name=name, shape=each.shape, dtype=each.dtype, value_bytes=each.value_bytes, on_host=True)
            for name, each in captures.items()
            if not each.large
        ]
        if settings.enable_hisparse:
            self.settings = memory.within_host_memory(settings, self.states)
        self.kernel_choices = self._kernels.choices | self._communicator.choices
        generation = read_generation_config(folder)
        self.metadata = ModelMetadata(
            model_type=spec.model_type,
            architectures=tuple(map(str, config.get(list, "architectures", default=[]))),
            vocab_size=self._model.embed_head.size,
            eos_token_ids=tuple(sorted({*config.token_ids("eos_token_id"), *generation.token_ids("eos_token_id")})),
            sampling_defaults=sampling_defaults(generation),
            weight_bytes=meta.bytes,
            experts=max((moe.spec.experts for moe in whole.expert_layers), default=0),
            expert_layers=tuple(moe.layer for moe in whole.expert_layers),
            captures=captures,
            images=image_limits(vision, limits) if vision else None,
            device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            numerics=numerics(settings, layout, device) if limits.deterministic else "",
        )

    def cache_budget(self) -> int:
        """The bytes for the KV cache. It is the minimum over all ranks, so that they make the same pools."""
        step_bytes = self._largest_step_bytes() if self._device.type == "cuda" else 0
        left = memory.device_memory(self._device, self._ranks_sharing_memory)
        budget = memory.cache_budget(left, self.metadata.weight_bytes, step_bytes, self.settings)
        return int(min_over_ranks(budget))

    def allocate(self, pools: list[Pool]) -> None:
        """Allocates the KV cache, warms up, and captures CUDA graphs."""
        started, limits = time.monotonic(), self._limits
        with self.memory_saver.region(CACHE):
            self.cache = self._make_cache(pools)
        self._runner = self._make_runner(self.cache)
        if self._images:
            self._images.warm_up()
        # Largest first, so that the smaller steps reuse its memory.
        for tokens in reversed(trial_sizes(limits.step_tokens)) if self._device.type == "cuda" else [1]:
            self._warm_up(plan := warmup_step(limits, tokens))
            self._warm_up(StepPlan(decode_slots=[chunk.slot for chunk in plan.chunks]))
        if self._device.type == "cuda":
            self._capture_graphs()
        if limits.deterministic:
            DeterminismCheck(self, limits, pools, self.metadata.vocab_size, self._device).verify()
            self.cache.clear()
        if self._rebalancer:
            self._rebalancer.start()
        log.info("Warmed up in %.1f s", time.monotonic() - started)

    def forward(self, plans: list[StepPlan]) -> None:
        """Queues a step up to its logits. It takes a plan for each attention group, and at least one has work."""
        if self._rebalancer:
            self._rebalancer.before_step()
        if self._adapters:
            self._adapters.before_step(plans)
        if self._images:
            self._images.prepare(plans[self.rank_info.attention_group])
        self._runner.forward(plans)

    def drafts(self) -> Drafts:
        """The draft tokens of the step that `forward` queued. It waits for the device."""
        return self._runner.drafts() if isinstance(self._runner, DraftingRunner) else {}

    def sample(self, masks: TokenMasks | None = None) -> PendingStep:
        """Queues the rest of the step, for this rank's attention group."""
        step = self._runner.sample(masks)
        if self._rebalancer:
            step.rebalanced = self._rebalancer.take_report()
        return step

    def run_control_op(self, op: RankOp) -> ControlResult:
        """For the control thread. Raises only if the rank is left in a state that must not serve."""
        if isinstance(op, LoraChange):
            self.enter_thread()
            return self._adapters.change(op) if self._adapters else ControlResult("LoRA needs --enable-lora")
        updater = self._weight_updater  # Making it sets this thread's device.
        if isinstance(op, Commit | CheckWeights) and self._rebalancer and WEIGHTS not in self.memory_saver.released:
            self._rebalancer.use_checkpoint_order()
        if not isinstance(op, SetReleased):
            return updater.run(op)
        self.memory_saver.set_released(set(op.tags), self.cache)
        return ControlResult()

    def enter_thread(self) -> None:
        """For another thread that waits for steps. Otherwise CUDA would open a context on the first GPU for it."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def start_profiler(self, path: Path, **options: bool) -> Callable[[], None]:
        return profiler.start_profiler(path, **options)

    def bind_kv_copier(self, host_pages: Sequence[Mapping[str, np.ndarray]]) -> Callable[[Pack | Unpack], CopyResult]:
        """Returns the function that copies pages to and from transfer buffers. It may run in a thread of its own."""
        assert self._kv_copier
        self._kv_copier.bind(self.states, self.cache.state, host_pages, self.rank_info.rank)
        return self._kv_copier.run

    def open_tiers(
        self, pools: list[Pool], slab_pages: list[int], host_pages: Mapping[str, np.ndarray] | None = None
    ) -> TierMover:
        """Moves this rank's pages between tiers. With `host_pages`, it moves those entries on the host instead."""
        if host_pages is None:
            stacks, info = self.cache.stacks, self.rank_info
            shard = f"{info.rank % info.layout.group_ranks + info.stage * info.layout.group_ranks}"
            # Rank 0's files are the index of the disk tier, so it writes placeholders for later stages' pools.
            if info.world_rank == 0:
                stacks = [
                    own or ([self._placeholder_pages(pool)] if pool.page_bytes else [])
                    for own, pool in zip(stacks, pools, strict=True)
                ]
        else:
            arrays = ([host_pages[each.name] for each in pool.entries if each.name in host_pages] for pool in pools)
            stacks = [[torch.from_numpy(a).view(torch.uint8).view(1, len(a), -1) for a in own] for own in arrays]
            shard = "host"
        if self._limits.deterministic:  # Another machine's KV cache may differ by rounding.
            shard += f" {platform.node()} {self.metadata.numerics}"
        checkpoint = self._checkpoint
        files = PageFiles.of(self.settings, checkpoint, pools, self.rank_info.layout, shard) if checkpoint else None
        return TierMover(pools, stacks, slab_pages, files)

    @functools.cached_property
    def _weight_updater(self) -> WeightUpdater:
        model = self.config, self.quantization, self.weights, self.meta_weights, self._model.tower
        return WeightUpdater(self.settings, *model, self.memory_saver, self.rank_info.world_rank)

    def _placeholder_pages(self, pool: Pool) -> torch.Tensor:
        return torch.zeros(1, pool.pages, 8, dtype=torch.uint8, device=self._device)

    def _make_cache(self, pools: list[Pool]) -> KVCache:
        own = [pool.of_stage(self.rank_info.stage) for pool in pools]
        return KVCache(own, self._limits.sequences + 1, self._limits.context_length, self._device)

    def _make_runner(self, cache: KVCache) -> ModelRunner:
        model, limits = self._model, self._limits
        captures = stage_captures(self.metadata.captures, model.builder)
        parts = model, self._sampler, captures, cache, limits, self._communicator
        if self._link:
            return stage_runner(model.builder.is_last_stage, bool(limits.drafts))(self._link, *parts)
        return (DraftingRunner if limits.drafts else ModelRunner)(*parts)

    def _run_step(self, plan: StepPlan) -> StepResult:
        self.forward([plan] * self.rank_info.layout.attn_dp)
        return self.sample().result()

    def _warm_up(self, plan: StepPlan) -> None:
        """With LoRA, it runs the step with each set of kernels that adapters may need."""
        for _ in self._adapters.each_scope() if self._adapters else [None]:
            self._run_step(plan)

    def _largest_step_bytes(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        rows = (entry.row_tokens for entry in self.states if isinstance(entry, PagedState))
        padding = Pool("padding", tuple(self.states), 1, math.lcm(self._limits.page_tokens, *rows))
        self._runner = self._make_runner(self._make_cache([padding]))
        self._warm_up(warmup_step(self._limits, self._limits.step_tokens))
        del self._runner
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def _capture_graphs(self) -> None:
        settings, limits = self.settings, self._limits
        if settings.disable_cuda_graph:
            return
        if not all_ranks_agree(self._kernels.graph_safe):
            log.warning("Running without CUDA graphs, because a chosen kernel waits for the device")
            return
        decode = decode_sizes(min(settings.cuda_graph_max_bs_decode or limits.sequences, limits.sequences))
        mixed = [] if settings.disable_prefill_cuda_graph else self._mixed_sizes
        self._runner.capture([] if settings.disable_decode_cuda_graph else decode, mixed)
        if isinstance(self._runner, DraftingRunner) and not settings.disable_decode_cuda_graph:
            self._runner.capture_drafting(decode_sizes(limits.drafting_sequences))
