"""The real rank process around the simulated executor. The model path says how the last rank's start goes wrong."""

import os
import signal

from tests.support.simulated_executor import MODELS, SimulatedExecutor
from trunkline.common.errors import StartupError
from trunkline.worker.engine import startup


def load(start, store, on_kernel_check):
    settings, rank_info = start.settings, start.rank_info
    match settings.model_path if rank_info.rank == settings.tp_size - 1 else None:
        case "missing":
            raise StartupError("There is no such model")
        case "too-large":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes")
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crashing-kernel" | "always-crashing":
            if "wild" not in start.crashed or settings.model_path == "always-crashing":
                on_kernel_check("wild")
                os.kill(os.getpid(), signal.SIGUSR1)
    budget = 1 if settings.model_path == "no-room" else 1 << 30
    return SimulatedExecutor(MODELS["hybrid"][:1], settings, budget, rank_info)


if __name__ == "__main__":
    startup.main(load)
