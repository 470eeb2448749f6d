"""One rank's profiler. Whatever goes wrong with it, the rank goes on serving."""

from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.worker.engine.messages import StartProfile

if TYPE_CHECKING:
    from trunkline.worker.execution.profiler import Profiler


class Recorder:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._profiler: Profiler | None = None
        self._problem = ""

    def start(self, profile: StartProfile) -> None:
        from trunkline.worker.execution.profiler import Profiler

        path = Path(profile.files[self._rank])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._profiler = Profiler(
                path,
                cpu=profile.cpu,
                gpu=profile.gpu,
                with_stack=profile.with_stack,
                record_shapes=profile.record_shapes,
            )
        except Exception as error:
            self._problem = f"rank {self._rank} cannot start its profiler: {error}"

    def stop(self) -> str:
        """What went wrong, if anything."""
        profiler, problem, self._profiler, self._problem = self._profiler, self._problem, None, ""
        try:
            if profiler:
                profiler.stop()
        except Exception as error:
            return f"rank {self._rank} cannot write its trace: {error}"
        return problem
