"""Brings a model up on a device: settings, kernels, weights, cache and graphs."""

import json
import logging
import time

import torch

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.settings import Settings
from trunkline.worker.checkpoints.config import read_config, read_generation_config, sampling_defaults
from trunkline.worker.checkpoints.files import list_tensors
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.execution import memory
from trunkline.worker.execution.graphs import bucket_sizes
from trunkline.worker.execution.resolve import pick_device, requested_kernels, resolve
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.runner import Runner
from trunkline.worker.execution.sampler import Sampler
from trunkline.worker.execution.warmup import practice_decode, practice_step
from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.kernels.ops.sampling import Sample
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.families import family_of
from trunkline.worker.state import ROUTED_EXPERTS, PagedState, Pool
from trunkline.worker.step import ModelFacts, StepPlan

log = logging.getLogger(__name__)

# Above this, the GPU needs longer for a step than Python needs to launch it.
_LARGEST_MIXED_GRAPH = 1280
_SMALLEST_MIXED_GRAPH = 32


class Executor:
    def __init__(self, settings: Settings, guard: CrashGuard | None = None) -> None:
        started, dummy = time.monotonic(), settings.load_format == "dummy"
        folder = locate(settings.model_path, settings.revision, weights=not dummy)
        config = read_config(folder, json.loads(settings.json_model_override_args))
        family = family_of(config)
        self._device = pick_device(settings)
        self.settings, self._limits = resolve(settings, config, self._device)
        self._kernels = KernelTable(requested_kernels(settings), guard or CrashGuard())
        stored, dtype = None if dummy else list_tensors(folder), getattr(torch, self.settings.dtype)

        def build(weight_device: torch.device) -> tuple[Builder, Decoder, Sample]:
            builder = Builder(Weights(stored, dtype, weight_device), self._kernels, self._limits, dtype, self._device)
            model = family(builder, config)
            return (
                builder,
                model,
                builder.op(Sample, vocabulary=model.vocabulary.size, most_tokens=self._limits.sequences),
            )

        # A first build without memory shows what is needed, so that kernels are checked while the device is empty.
        outline = build(torch.device("meta"))[0].weights
        outline.verify_names()
        memory.require_room_for_weights(self._device, outline.bytes, settings.mem_fraction_static)
        self._kernels.settle()
        checked = time.monotonic()
        builder, self._model, sample = build(self._device)
        builder.weights.load()
        log.info(
            "Checked kernels in %.1f s, and loaded %.2f GB of %s weights on %s in %.1f s",
            *(checked - started, outline.bytes / 1e9, self.settings.dtype, self._device, time.monotonic() - checked),
        )

        self._sampler = Sampler(sample, self._limits.sequences + 1)
        self._routes_entry = _routes_entry(self._model) if settings.enable_return_routed_experts else None
        self.states = [*builder.states, *([self._routes_entry] if self._routes_entry else [])]
        self.kernel_choices = self._kernels.choices
        generation = read_generation_config(folder)
        self.facts = ModelFacts(
            model_type=config.get(str, "model_type"),
            architectures=tuple(map(str, config.get(list, "architectures", default=[]))),
            vocab_size=self._model.vocabulary.size,
            eos_token_ids=tuple(sorted({*config.token_ids("eos_token_id"), *generation.token_ids("eos_token_id")})),
            sampling_defaults=sampling_defaults(generation),
            weight_bytes=outline.bytes,
        )

    def cache_budget(self) -> int:
        step_bytes = self._largest_step_bytes() if self._device.type == "cuda" else 0
        return memory.cache_budget(self._device, self.facts.weight_bytes, step_bytes, self.settings.mem_fraction_static)

    def allocate(self, pools: list[Pool]) -> None:
        started, limits = time.monotonic(), self._limits
        self._runner = self._make_runner(pools)
        for tokens in trial_sizes(limits.step_tokens) if self._device.type == "cuda" else [1]:
            self._runner.submit(plan := practice_step(limits, tokens)).result()
            self._runner.submit(practice_decode(plan)).result()
        if self._device.type == "cuda":
            self._capture_graphs()
        log.info("Warmed up in %.1f s", time.monotonic() - started)

    def submit(self, plan: StepPlan) -> PendingStep:
        return self._runner.submit(plan)

    def _make_runner(self, pools: list[Pool]) -> Runner:
        return Runner(self._model, self._sampler, pools, self._limits, self._routes_entry)

    def _largest_step_bytes(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        runner = self._make_runner([Pool("padding", tuple(self.states), 1, self._limits.page_tokens)])
        runner.submit(practice_step(self._limits, self._limits.step_tokens)).result()
        del runner
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def _capture_graphs(self) -> None:
        settings, limits = self.settings, self._limits
        if settings.disable_cuda_graph:
            return
        if not self._kernels.graph_safe:
            log.warning("Running without CUDA graphs, because a chosen kernel waits for the device")
            return
        decode = bucket_sizes(min(settings.cuda_graph_max_bs_decode or limits.sequences, limits.sequences))
        mixed = bucket_sizes(min(_LARGEST_MIXED_GRAPH, limits.step_tokens), _SMALLEST_MIXED_GRAPH)
        self._runner.capture(
            [] if settings.disable_decode_cuda_graph else decode, [] if settings.disable_prefill_cuda_graph else mixed
        )


def _routes_entry(model: Decoder) -> PagedState:
    if not model.expert_layers:
        raise StartupError("--enable-return-routed-experts: this model has no experts")
    shape = model.expert_layers[0].shape
    dtype, size = ("uint8", 1) if shape.experts <= 256 else ("uint16", 2)
    return PagedState(
        name=ROUTED_EXPERTS, shape=(model.layer_count, shape.top_k), dtype=dtype, value_bytes=size, on_host=True
    )
