"""A trace of some steps, for chrome://tracing or Perfetto, and the time that each GPU kernel takes in one."""

import collections
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

IDLE = "(idle)"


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


def trace_kernels(work: Callable[[], object]) -> dict[str, list[float]]:
    """Runs `work`, which must wait for the GPU, and returns `kernel_microseconds` of its trace."""
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        stop = start_profiler(path := Path(file.name), cpu=False, gpu=True, with_stack=False, record_shapes=False)
        try:
            work()
        finally:
            stop()
        return kernel_microseconds(path)


def kernel_microseconds(trace: Path) -> dict[str, list[float]]:
    """Each launch's time, by kernel and grid, with the costliest kernel first.

    Kernels overlap, so each is charged the time from the end of the one before it to its own.
    """
    events = json.loads(trace.read_bytes())["traceEvents"]
    events = [event for event in events if event.get("cat", "").startswith(("kernel", "gpu_"))]
    events.sort(key=lambda event: event["ts"] + event["dur"])
    next_starts = [*itertools.accumulate((event["ts"] for event in reversed(events)), min)][::-1]
    times, last = collections.defaultdict(list), min(next_starts, default=0)
    for event, start in zip(events, next_starts, strict=True):
        if start > last:
            times[IDLE].append(start - last)
            last = start
        end = event["ts"] + event["dur"]
        times[f"{event['name'][:60]} {event['args'].get('grid', '')}".strip()].append(end - last)
        last = end
    return dict(sorted(times.items(), key=lambda each: -sum(each[1])))
