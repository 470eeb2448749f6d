"""transformers needs gigabytes for the scores and logits of a long prompt, so tests that share a GPU take turns."""

import contextlib
import fcntl
import itertools
import os
import time
from pathlib import Path

LARGE_TOKENS = 1000
LARGE_REFERENCE_GIB = 18
LOCK_FOLDER_VARIABLE = "TEST_GPU_LOCKS"


@contextlib.contextmanager
def turn_for(tokens):
    """Waits until few enough other processes are running a large reference."""
    if tokens < LARGE_TOKENS or LOCK_FOLDER_VARIABLE not in os.environ:
        yield
        return
    import torch

    for path in itertools.cycle(Path(os.environ[LOCK_FOLDER_VARIABLE]).glob("*.lock")):
        with path.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
                continue
            yield
            torch.cuda.empty_cache()
            return
