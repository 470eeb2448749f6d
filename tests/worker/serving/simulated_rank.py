"""The real rank process around the simulated executor. The model path says how the last rank's start goes wrong."""

import os
import signal

from tests.support.simulated_executor import MODELS, SimulatedExecutor
from trunkline.common.errors import FinalStartupError, StartupError
from trunkline.worker.engine import startup
from trunkline.worker.engine.messages import CheckingKernel, TryingDrafts


def load(start, store, send):
    settings, rank_info = start.settings, start.rank_info
    if settings.model_path.endswith("with-its-head") and settings.drafts_are_optional:
        send(TryingDrafts())
    match settings.model_path if rank_info.rank == settings.tp_size - 1 else None:
        case "missing":
            raise StartupError("There is no such model")
        case "too-large":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes")
        case "too-large-with-its-head" if settings.drafts_are_optional:
            raise MemoryError
        case "missing-even-with-its-head":
            raise StartupError("There is no such model")
        case "damaged-even-with-its-head":
            raise FinalStartupError("A tensor is damaged")
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crashing-kernel" | "always-crashing":
            if "wild" not in start.crashed or settings.model_path == "always-crashing":
                send(CheckingKernel("wild"))
                os.kill(os.getpid(), signal.SIGUSR1)
    budget = 1 if settings.model_path == "no-room" else 1 << 30
    return SimulatedExecutor(MODELS["hybrid"][:1], settings, budget, rank_info)


if __name__ == "__main__":
    startup.main(load)
