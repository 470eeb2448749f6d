"""Prints the shared memory that each kernel asks for at real shapes, on a GPU of the given compute capability.

It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import json
import sys
import tempfile

import torch
import triton

from tests.support.hopper import META, ShapesOnly, pretend_to_have_a_gpu
from tests.worker.kernels.fast.test_fast_kernels import REAL
from trunkline.worker.kernels.registry import DETERMINISTIC_GPU, kernel_paths, load_kernel

_TOKENS = [2, 32, 64, 200, 512, 2048]


def skip_machine_code(_=None, stages=None, *__):
    """Shared memory is allocated before the PTX is made, and the later stages take most of the time."""
    if stages:
        stages["ptx"], stages["cubin"] = lambda _, metadata: metadata.update(name="") or "", lambda *_: b""
    return __name__, __name__


def main(capability, names):
    def report(compiled):
        needs = {"op": repr(kernel), "kernel": compiled.src.name, "tokens": tokens, "shared": compiled.metadata.shared}
        print(json.dumps(needs), flush=True)

    pretend_to_have_a_gpu(report, capability)
    for kind, shapes, max_tokens in (case for case in REAL if case[0].name in names):
        for path in {kernel_paths(kind.name)["triton"], *kernel_paths(kind.name, DETERMINISTIC_GPU).values()}:
            kernel = load_kernel(kind(dtype=torch.bfloat16, device=META, **shapes), path)
            triton.knobs.runtime.add_stages_inspection_hook = skip_machine_code
            for tokens in [] if kernel.unsupported_reason() else _TOKENS:
                kernel.trial(min(tokens, max_tokens), ShapesOnly())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:  # Keeps the empty binaries out of the real cache.
        main(int(sys.argv[1]), sys.argv[2:])
