"""The rate at which a checkpoint's weights load, beside the rate at which threads can merely read its files.

Usage, from the top of the checkout: python -m scripts.compare_load --model FOLDER [any flag of `trunkline serve`]
"""

import argparse
import functools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from trunkline.common import logs
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.execution.graphs import gc_paused
from trunkline.worker.execution.loader import LoadedModel

READERS, PIECE_BYTES, REPEATS = (8, 16), 8 << 20, 3


def evict(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files, readers=READERS[0]):
    def read_share(reader):
        piece = bytearray(PIECE_BYTES)
        for path in files:
            with path.open("rb", buffering=0) as file:
                for offset in range(reader * PIECE_BYTES, path.stat().st_size, readers * PIECE_BYTES):
                    os.preadv(file.fileno(), [piece], offset)

    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read_share, range(readers)))


def seconds_of(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def gigabytes(files):
    return sum(path.stat().st_size for path in files) / 1e9


@gc_paused()  # As in a worker that loads.
def compare(executor, files):
    size = gigabytes(files)
    works = {"loading": executor.weights.load}
    works |= {f"reading with {readers} threads": functools.partial(read, files, readers) for readers in READERS}
    for source, prepare, repeats in (("the page cache", read, REPEATS), ("the disk", evict, 1)):
        for name, work in works.items():
            rates = []
            for _ in range(repeats):
                prepare(files)
                rates.append(size / seconds_of(work))
            print(f"{size:.1f} GB from {source}, {name}: {statistics.median(rates):.1f} GB/s", flush=True)


def start():
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    settings = resolve(parser.parse_args(), os.environ)
    logs.configure("worker", settings.log_level)
    files, load = sorted(Path(settings.model_path).glob("*.safetensors")), Weights.load

    def load_first(weights):
        os.sync()  # Files that were just written would otherwise go to the disk during the measurement.
        read(files)
        size, seconds = gigabytes(files), seconds_of(lambda: load(weights))
        print(f"{size:.1f} GB from the page cache, the worker's first load: {size / seconds:.1f} GB/s", flush=True)

    with mock.patch.object(Weights, "load", load_first):
        return LoadedModel(settings), files


if __name__ == "__main__":
    compare(*start())
