"""One rank of `trunkline bench allreduce`. Rank 0 leaves the timings in a file."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.common.processes import die_with_parent
from trunkline.common.settings import Settings
from trunkline.worker.execution.resolve import pick_device
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.parallel import autotune
from trunkline.worker.parallel.group import CommGroup
from trunkline.worker.parallel.reducers import Reducer
from trunkline.worker.parallel.symmetric import Allocator


def measure(settings: Settings, rank: int, folder: str, width: int, tokens: int) -> dict[str, object]:
    rank_info = RankInfo(ParallelLayout(tp=settings.tp_size), rank, rank * settings.gpu_id_step)
    device = pick_device(settings, rank_info)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=settings.tp_size, rank=rank)
    group = CommGroup(rank_info, [range(settings.tp_size)], device, settings.dist_timeout)
    memory = Allocator(device, settings.enable_symm_mem)
    norm, kernels = AddNorm(dtype=torch.bfloat16, device=device, dim=width, eps=1e-6), KernelTable({}, CrashGuard())
    kernels.choose(norm, tokens)
    kernels.select()
    library = Reducer(group, kernels.choose(norm, tokens), memory.zeros([group], tokens, width, dtype=norm.dtype))
    timings = autotune.time_reducers(autotune.candidates(library, settings, requested="flashinfer"))
    dist.destroy_process_group()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": name, "symmetric_memory": memory.kind, "seconds": timings}


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    job = json.loads(sys.argv[1])
    logs.configure("bench", "warning" if job["rank"] else "info")
    try:
        result = measure(Settings(**job.pop("settings")), **job)
    except StartupError as error:
        result = {"error": str(error)}
    if job["rank"] == 0:
        (Path(job["folder"]) / "result.json").write_text(json.dumps(result))
