"""Runs a Gluon kernel that waits for a barrier at which nobody arrives. That breaks its process's CUDA context."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from trunkline.worker.kernels.fast.runtime.gluon_rings import await_slot, make_barriers


@gluon.jit
def wait_alone(out):
    gl.store(out, await_slot(make_barriers(1, 1), gl.program_id(0)))


if __name__ == "__main__":
    wait_alone[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))
    print("launched", flush=True)
    torch.cuda.synchronize()
