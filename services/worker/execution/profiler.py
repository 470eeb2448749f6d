"""A trace of some steps, for chrome://tracing or Perfetto."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity


class Profiler:
    def __init__(self, path: Path, *, cpu: bool, gpu: bool, with_stack: bool, record_shapes: bool) -> None:
        gpu = gpu and torch.cuda.is_initialized()
        activities = [ProfilerActivity.CPU] * (cpu or not gpu) + [ProfilerActivity.CUDA] * gpu
        self._path = path
        self._profile = torch.profiler.profile(
            activities=activities, with_stack=with_stack, record_shapes=record_shapes
        )
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()
        self._profile.export_chrome_trace(str(self._path))
