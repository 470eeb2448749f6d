"""Runs the GPU tests on one card, as many at once as fit: `python -m tests.gpu.run [PYTEST_ARGUMENT...]`.

Most of a test's time goes to starting a server and compiling kernels on one core, so the tests run side by side. Each
has a process of its own, whose end frees all of its GPU memory. A test declares how much it holds, and about how long
it takes, with `@pytest.mark.gpu(gib=..., seconds=...)`. Those that are also `slow` run only with `-m "gpu and slow"`.
"""

import multiprocessing.forkserver
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.large_references import LARGE_REFERENCE_GIB, LOCK_FOLDER_VARIABLE

# None of them starts CUDA, which a forked process could not then use. The first sets variables that the others read.
PRELOADED = ["tests.conftest", "torch", "triton", "transformers.modeling_utils"]
OUTCOMES = {0: "passed", 100: "skipped"}


class Case(NamedTuple):
    name: str
    gib: float = 2
    seconds: float = 10
    queues: int = 2  # Hardware queues for its streams. The card has only so many for all processes.


class Collector:
    def pytest_collection_finish(self, session):
        self.cases = [Case(item.nodeid, **item.get_closest_marker("gpu").kwargs) for item in session.items]


class SkipWatcher:
    was_skipped = False

    def pytest_runtest_logreport(self, report):
        self.was_skipped |= report.skipped


def run_case(case, folder):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(case.queues)
    os.environ[LOCK_FOLDER_VARIABLE] = str(folder.parent)
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    watcher = SkipWatcher()
    options = ["-q", "-rs", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", f"--basetemp={folder / 'files'}"]
    status = pytest.main([case.name, *options], [watcher])
    sys.exit(int(status) or (100 if watcher.was_skipped else 0))


def card_gib(kind):
    query = ["nvidia-smi", f"--query-gpu=memory.{kind}", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query)) / 1024


def run_all(cases, root):
    """Yields each case as it ends, with its outcome, its duration and its log. The longest start first."""
    context = multiprocessing.get_context("forkserver")
    waiting, running = sorted(cases, key=lambda case: (-case.seconds, -case.gib)), {}
    large_references = 2 if card_gib("free") > 100 else 1
    for slot in range(large_references):
        Path(root, f"{slot}.lock").touch()
    budget = card_gib("free") - large_references * LARGE_REFERENCE_GIB
    while waiting or running:
        for case in list(waiting):
            held = sum(each.gib for each, *_ in running.values())
            if not running or (len(running) < os.cpu_count() and held + case.gib <= budget):
                waiting.remove(case)
                folder = Path(tempfile.mkdtemp(dir=root))
                process = context.Process(target=run_case, args=(case, folder))
                process.start()
                running[process.sentinel] = case, process, folder, time.monotonic()
        for sentinel in wait(running):
            case, process, folder, began = running.pop(sentinel)
            process.join()
            yield case, OUTCOMES.get(process.exitcode, "FAILED"), time.monotonic() - began, (folder / "log").read_text()
            shutil.rmtree(folder)  # A checkpoint takes gigabytes.


def main():
    began, collector, counts = time.monotonic(), Collector(), Counter()
    os.environ["OMP_NUM_THREADS"] = "2"
    multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()  # Its imports overlap the collection's.
    if status := pytest.main(["--collect-only", "-qqq", "-m", "gpu and not slow", *sys.argv[1:]], [collector]):
        sys.exit(status)
    with tempfile.TemporaryDirectory() as root:
        for case, outcome, seconds, log in run_all(collector.cases, root):
            counts[outcome] += 1
            print(f"{time.monotonic() - began:4.0f} s: {outcome} in {seconds:3.0f} s: {case.name}", flush=True)
            if outcome != "passed":
                print(log, flush=True)
    print(f"{dict(counts)} in {time.monotonic() - began:.0f} s")
    sys.exit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
