"""The real rank process around the simulated executor. The model path says how the last rank's start goes wrong."""

import os
import signal
import sys
from collections import namedtuple
from types import SimpleNamespace

from tests.support.simulated_executor import MODELS, SimulatedExecutor
from trunkline.common.errors import StartupError
from trunkline.worker.engine import __main__ as rank
from trunkline.worker.engine import rendezvous


def make_executor(settings, guard, rank_info):
    match settings.model_path if rank_info.rank == settings.tp_size - 1 else None:
        case "missing":
            raise StartupError("There is no such model")
        case "too-large":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes")
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crashing-kernel" | "always-crashing":
            if "wild" not in guard.crashed or settings.model_path == "always-crashing":
                guard.announce("wild")
                os.kill(os.getpid(), signal.SIGUSR1)
    budget = 1 if settings.model_path == "no-room" else 1 << 30
    return SimulatedExecutor(MODELS["hybrid"][:1], settings, budget, rank_info.attention_group)


if __name__ == "__main__":
    sys.modules["trunkline.worker.execution.loader"] = SimpleNamespace(LoadedModel=make_executor)
    sys.modules["trunkline.worker.kernels.table"] = SimpleNamespace(CrashGuard=namedtuple("Guard", "crashed announce"))
    rendezvous.join_process_group = lambda *arguments: None
    rank.main(*map(int, sys.argv[1:]))
