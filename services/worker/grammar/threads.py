"""Threads for grammar work, which cannot be interrupted and may take any time."""

import contextlib
import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from trunkline.worker.grammar.matcher import RequestGrammars

_STALL_SECONDS = 0.004
_MAX_SPARE_THREADS = 16


class DeadlinePool:
    """Runs one step's jobs side by side. Jobs that a slow one keeps waiting get a spare thread."""

    def __init__(self, threads: int) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unstarted_threads = threads
        self._spares = threading.Semaphore(_MAX_SPARE_THREADS)

    def run(self, jobs: list[Callable[[], None]], seconds: float) -> None:
        """Returns when all have ended, or after that long. The rest then still run."""
        deadline, started, ended = time.monotonic() + seconds, itertools.count(), itertools.count(1)
        all_ended: queue.SimpleQueue[None] = queue.SimpleQueue()

        def run_one() -> None:
            jobs[next(started)]()
            if next(ended) == len(jobs):
                all_ended.put(None)

        for _ in jobs:
            self._jobs.put(run_one)
        for _ in range(min(self._unstarted_threads, len(jobs))):
            self._unstarted_threads -= 1
            threading.Thread(target=self._work, name="grammar-mask", daemon=True).start()
        while time.monotonic() < deadline:
            try:
                return all_ended.get(timeout=_STALL_SECONDS)
            except queue.Empty:
                if not self._jobs.empty() and self._spares.acquire(blocking=False):
                    threading.Thread(target=self._work_until_empty, name="grammar-mask", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _work_until_empty(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._jobs.get_nowait()()
        self._spares.release()


class FairPool:
    """Runs each request's jobs in order, a slice at a time. The request that has had the least time goes next."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._jobs: dict[RequestGrammars, deque[Iterator[None]]] = {}
        self._turns: list[tuple[float, int, RequestGrammars]] = []
        self._arrivals = itertools.count()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, request: RequestGrammars, job: Iterator[None]) -> None:
        """A job yields between its slices."""
        with self._lock:
            if request not in self._jobs:
                self._jobs[request] = deque()
                self._queue_turn(request)
            self._jobs[request].append(job)

    def _queue_turn(self, request: RequestGrammars) -> None:
        heapq.heappush(self._turns, (request.background_seconds, next(self._arrivals), request))
        self._threads.submit(self._run_slice)

    def _run_slice(self) -> None:
        with self._lock:
            _, _, request = heapq.heappop(self._turns)
            jobs, began = self._jobs[request], time.monotonic()
        has_ended = next(jobs[0], True)
        with self._lock:
            request.background_seconds += time.monotonic() - began
            if has_ended:
                jobs.popleft()
            if jobs:
                self._queue_turn(request)
            else:
                del self._jobs[request]
