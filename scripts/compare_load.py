"""The rate at which a checkpoint's weights load, beside the rate at which threads can merely read its files.

Usage, from the top of the checkout: python -m scripts.compare_load --model FOLDER [any flag of `trunkline serve`]
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from trunkline.common import logs
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.worker.execution.executor import Executor

READERS, PIECE_BYTES = 8, 8 << 20


def evict(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files):
    def read_share(reader):
        piece = bytearray(PIECE_BYTES)
        for path in files:
            with path.open("rb", buffering=0) as file:
                for offset in range(reader * PIECE_BYTES, path.stat().st_size, READERS * PIECE_BYTES):
                    os.preadv(file.fileno(), [piece], offset)

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read_share, range(READERS)))


def seconds_of(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def compare(executor, files):
    size = sum(path.stat().st_size for path in files) / 1e9
    for source, prepare in (("the page cache", read), ("the disk", evict)):
        rates = []
        for work in (executor.weights.load, lambda: read(files)):
            prepare(files)
            rates.append(size / seconds_of(work))
        print(f"{size:.1f} GB from {source}: loading {rates[0]:.1f} GB/s, reading {rates[1]:.1f} GB/s", flush=True)


def start():
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    settings = resolve(parser.parse_args(), os.environ)
    logs.configure("worker", settings.log_level)
    return Executor(settings), sorted(Path(settings.model_path).glob("*.safetensors"))


if __name__ == "__main__":
    compare(*start())
