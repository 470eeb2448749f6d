"""Times the model fingerprint on a checkpoint with a published model's tensors, with a cold and a warm page cache.

    python -m tests.benchmarks.fingerprint DeepSeek-V3 FOLDER

The files are sparse: only the blocks that the fingerprint reads are on the disk.
"""

import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.support.checkpoints import CONFIGS
from tests.support.meta_weights import meta_weights
from trunkline.common.fleet import fingerprints
from trunkline.common.settings import Settings

FILE_BYTES = 4 << 30


def write_sparse(folder, shapes):
    headers, end = [{}], 0
    for name, shape in sorted(shapes.items()):
        if end > FILE_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][name] = {"dtype": "U8", "shape": shape, "data_offsets": (end, end := end + math.prod(shape))}
    for number, header in enumerate(headers):
        text = json.dumps(header).encode()
        (path := folder / f"{number}.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + [*header.values()][-1]["data_offsets"][1])
    places = {name: f"{number}.safetensors" for number, header in enumerate(headers) for name in header}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def fill_spans(file, spans):
    with open(f"/proc/self/fd/{file}", "r+b", buffering=0) as target:
        for start, length in spans:
            if start > 1 << 22:  # Beyond the header.
                os.pwrite(target.fileno(), b"\1" * min(length, os.fstat(file).st_size - start), start)
    return [b""] * len(spans)


def both(settings):
    fingerprints.model_fingerprint(settings)
    fingerprints.legacy_model_fingerprint(settings)


def main(model, parent):
    shapes = {read.name: read.shape for read in meta_weights(CONFIGS / model).loaders}
    with tempfile.TemporaryDirectory(dir=parent) as name:
        write_sparse(folder := Path(shutil.copytree(CONFIGS / model, name, dirs_exist_ok=True)), shapes)
        settings = Settings(model_path=name)
        with mock.patch.object(fingerprints, "_read_spans", fill_spans):
            both(settings)
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for cache in ("cold", "warm"):
            wall, cpu = time.perf_counter(), time.process_time()
            both(settings)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{model}, {len(shapes)} tensors, {cache}: {wall:.2f} s, {cpu:.2f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
