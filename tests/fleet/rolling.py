"""Replaces a model's workers, one by one, under 32 streams that never stop."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.fleet import load
from tests.support.servers import eventually


@contextlib.contextmanager
def steady_load(router, bodies):
    """Yields a growing list of each finished stream, with the index of its body. A failed request fails the block."""
    finished, stopping = [], threading.Event()

    def repeat(index):
        while not stopping.is_set():
            (stream := load.Stream()).read(router, bodies[index])
            assert stream.chunks[-1]["meta_info"]["finish_reason"]["type"] == "length", stream.chunks[-1]
            finished.append((index, stream))

    with ThreadPoolExecutor(len(bodies)) as pool:
        readers = [pool.submit(repeat, index) for index in range(len(bodies))]
        try:
            eventually(lambda: finished or any(reader.done() for reader in readers))
            yield finished
        finally:
            stopping.set()
        for reader in readers:
            reader.result()


def weights_named(stream):
    """The one name that all of a stream's chunks give."""
    [name] = {chunk["meta_info"]["weight_version"] for chunk in stream.chunks}
    return name


def replace(router, workers, start_worker, finished):
    """As Kubernetes does: each old worker gets SIGTERM once a new one serves. Returns the new workers."""
    new, leaving = [start_worker() for _ in workers], []
    for old, worker in zip(workers, new, strict=True):
        router.wait_for(worker)
        worker_id = router.entry(worker)["id"]
        eventually(lambda worker_id=worker_id: any(worker_id in stream.workers for _, stream in finished[-64:]))
        old.process.terminate()
        leaving.append(old)
    assert [old.process.wait(60) for old in leaving] == [0] * len(workers)
    return new
