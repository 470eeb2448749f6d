"""A trace of some steps, for chrome://tracing or Perfetto."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity


def start_profiler(path: Path, *, cpu: bool, gpu: bool, with_stack: bool, record_shapes: bool) -> Callable[[], None]:
    """Returns the function that stops it and writes the trace."""
    gpu = gpu and torch.cuda.is_initialized()
    activities = [ProfilerActivity.CPU] * (cpu or not gpu) + [ProfilerActivity.CUDA] * gpu
    profile = torch.profiler.profile(activities=activities, with_stack=with_stack, record_shapes=record_shapes)
    profile.start()

    def stop() -> None:
        profile.stop()
        profile.export_chrome_trace(str(path))

    return stop
