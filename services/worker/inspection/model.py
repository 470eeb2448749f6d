"""Makes the checks of a worker's start that need neither the weights' values nor a GPU."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from trunkline.common.errors import StartupError
from trunkline.common.models.report import Devices, ModelReport, RankSize
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.execution import memory
from trunkline.worker.execution.captures import enabled_captures
from trunkline.worker.execution.lora.settings import require_lora_targets, resolve_lora
from trunkline.worker.execution.resolve import (
    DeviceTraits,
    pick_device,
    ranks_sharing_memory,
    require_divisible_context,
    require_draft_head,
    require_sparse_attention,
    traits_of,
)
from trunkline.worker.inspection.default_drafts import DefaultDrafts, default_drafts
from trunkline.worker.inspection.sizes import MetaBuild, Sizer
from trunkline.worker.inspection.tensors import misfits
from trunkline.worker.layout import ParallelLayout, RankInfo

_CONTEXT_BYTES = 600 << 20  # An allowance for CUDA's context on a GPU that this machine does not have.
_MOST_GPUS = 64


def inspect_model(
    settings: Settings, folder: Path, stored: dict[str, StoredTensor] | None, planned: Devices | None, search: bool
) -> ModelReport:
    """Raises StartupError if the model cannot be built at all.

    `settings` have passed `resolve_parallel`. `planned` stands in for this machine's devices. With `search`, the
    report has the other layouts too.
    """
    settings, _ = resolve_lora(settings)  # Once, and not for each layout.
    problems: list[str] = []
    devices, traits, room = _planned(settings, planned, problems) if planned else _present(settings, problems)
    is_default, sizer = settings.drafts_are_optional, Sizer.of(settings, folder, stored, traits, room)
    settings, spec, quantization = sizer.settings, sizer.spec, sizer.quantization
    build = sizer.build(layout := ParallelLayout.of(settings), with_loaders=stored is not None)
    _, builder, model = build
    with _noting(problems):
        require_divisible_context(spec, layout)
        require_sparse_attention(spec, settings)
    with _noting(problems):
        require_draft_head(settings, builder.limits, model.draft_head)
    with _noting(problems):
        enabled_captures(settings, builder, model)
    with _noting(problems):
        require_lora_targets(builder)
    given = None
    with _noting(problems):
        builder.sharding.verify()
        given = sizer.size(layout)
        memory.require_room_for_weights(room, given.weight_bytes, settings)
    if stored is not None:
        problems += misfits(builder.weights, stored)
    gpus, layouts = _search(sizer, build, devices.count) if search and room.is_gpu else (devices.count, [])
    default = default_drafts(sizer, layout) if is_default else DefaultDrafts()
    return ModelReport(
        spec=spec,
        dtype=str(builder.dtype).removeprefix("torch."),
        weight_formats=list(dict.fromkeys(format.kind for _, format in quantization.rules)),
        host_table_bytes=sum(table.rows.nbytes for table in builder.weights.host_tables),
        devices=devices,
        problems=problems,
        tensors=None if stored is None else len(stored),
        given=given and default.resized(given, layout.all_to_all),
        layouts=[*map(default.resized, layouts)],
        draft_obstacle=default.obstacle,
        layout_gpus=gpus,
    )


def _search(sizer: Sizer, build: MetaBuild, gpus: int) -> tuple[int, list[RankSize]]:
    """The layouts that fit. If none does, the number of GPUs rises by powers of two until one does."""
    rules = build.builder.sharding
    whole_bytes = sum(build.builder.expert_bytes) * (build.layout.tp if rules.allows(build.layout) else 1)
    min_ep = 2 if sizer.settings.enable_eplb and build.builder.expert_bytes else 1
    for count in (gpus, *(2**power for power in range(gpus.bit_length(), _MOST_GPUS.bit_length()))):
        if layouts := [size for size in sizer.fitting(count, rules, whole_bytes) if size.ep >= min_ep]:
            return count, layouts
    return gpus, []


def _planned(
    settings: Settings, devices: Devices, problems: list[str]
) -> tuple[Devices, DeviceTraits, memory.DeviceMemory]:
    if (ranks := settings.replica_ranks * settings.dp_size) > devices.count:
        problems.append(f"Too few GPUs: the flags ask for {ranks} ranks, and --gpus gives {devices.count}")
    total = devices.memory_bytes
    return (
        devices,
        DeviceTraits("cuda", total, devices.capability),
        memory.DeviceMemory(total - _CONTEXT_BYTES, total, True),
    )


def _present(settings: Settings, problems: list[str]) -> tuple[Devices, DeviceTraits, memory.DeviceMemory]:
    device = torch.device("cuda:0" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")
    with _noting(problems):
        device = pick_device(settings, RankInfo())
    traits, room = traits_of(device), memory.device_memory(device, ranks_sharing_memory(settings, device))
    if not room.is_gpu:
        return Devices("CPU", 1, room.total, None), traits, room
    count = torch.cuda.device_count() * settings.nnodes
    return Devices(torch.cuda.get_device_name(device), count, room.total, traits.capability), traits, room


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        problems.append(str(error))
