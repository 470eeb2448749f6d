"""The CUDA products against their references, compiled for the CPU with stand-ins for their instructions."""

import ctypes
import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.moe import NO_EXPERT, Activation, Experts
from trunkline.worker.quantization.fp4 import Mxfp4, Nvfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8, RowFp8
from trunkline.worker.quantization.int4 import Int4
from trunkline.worker.quantization.unquantized import Unquantized

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    not (triton.knobs.runtime.interpret and shutil.which("c++")), reason="needs c++, and no GPU"
)

from trunkline.worker.kernels.fast.gemm.hopper import HopperExperts, HopperLinear  # noqa: E402
from trunkline.worker.kernels.fast.gemm.skinny import Tiling  # noqa: E402
from trunkline.worker.kernels.fast.runtime import nvrtc  # noqa: E402

ON_CPU = {"dtype": torch.bfloat16, "device": torch.device("cpu")}
FP8, NVFP4, MXFP4 = Fp8(128), Nvfp4(), Mxfp4()
ENTRY = """
extern "C" void run(int columns, int rows, int shared_bytes, void** p) {
    launch(columns, rows, THREADS, shared_bytes, [=] {
        skinny_gemm((u16*)p[0], (u8*)p[1], (u8*)p[2], (float*)p[3], (u16*)p[4], p[5],
                 (int*)p[6], (int4*)p[7], (int*)p[8], (short*)p[9], (long)p[10], (long)p[11]);
    });
}"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    numbers = itertools.count()

    def kernel(source, name, threads, shared_bytes, device):
        library, support = tmp_path / f"{next(numbers)}.so", Path(__file__).parents[4] / "support"
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", "-I", support, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=source + ENTRY, text=True, check=True, cwd=tmp_path)

        def run(grid, *arguments):
            values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
            ctypes.CDLL(str(library)).run(*grid, shared_bytes, (ctypes.c_void_p * len(values))(*values))

        return run

    monkeypatch.setattr(nvrtc, "CudaKernel", kernel)


@pytest.mark.parametrize(
    ("format", "inputs", "outputs", "config"),
    [
        pytest.param(Unquantized(), 336, 22, Tiling(2, 1, 1, 2, 2), marks=pytest.mark.slow),
        (FP8, 384, 136, Tiling(2, 2, 2, 2, 4)),
        pytest.param(NVFP4, 512, 48, Tiling(1, 2, 1, 1, 1), marks=pytest.mark.slow),
        (Int4(64), 320, 48, Tiling(1, 2, 1, 2, 1)),
        pytest.param(Mxfp8(), 160, 16, Tiling(1, 1, 1, 1, 1), marks=pytest.mark.slow),
        pytest.param(RowFp8(), 128, 18, Tiling(1, 1, 1, 1, 1), marks=pytest.mark.slow),
    ],
)
def test_a_linear_layer(monkeypatch, format, inputs, outputs, config):
    fields = {"inputs": inputs, "outputs": outputs, "format": format, "has_bias": True, "out_dtype": torch.float32}
    monkeypatch.setattr(HopperLinear, "config", lambda *_: config)
    monkeypatch.setattr(GemmOp, "rounds_to", torch.bfloat16)  # It never rounds to FP8.
    assert disagreement(HopperLinear(**ON_CPU, **fields), GemmOp(**ON_CPU, **fields), [19]) is None


@pytest.mark.parametrize(
    ("format", "hidden", "intermediate", "more"),
    [
        (MXFP4, 288, 32, {"has_bias": True, "activation": Activation(7.0, 1.702, 1.0)}),
        pytest.param(
            Int4(has_zeros=True), 384, 128, {"dtype": torch.float16, "has_bias": True}, marks=pytest.mark.slow
        ),
        pytest.param(Unquantized(), 144, 48, {}, marks=pytest.mark.slow),
        pytest.param(FP8, 128, 256, {}, marks=pytest.mark.slow),
        pytest.param(NVFP4, 64, 32, {}, marks=pytest.mark.slow),
    ],
)
def test_experts(monkeypatch, format, hidden, intermediate, more):
    def combine(self, products, ids, first, weights, out):  # Triton's interpreter has no bfloat16.
        local_experts = (ids != NO_EXPERT) & (ids >= first) & (ids < first + self.local_experts)
        out.copy_((products.unflatten(0, ids.shape) * weights[..., None]).where(local_experts[..., None], 0).sum(1))

    fields = {
        **ON_CPU,
        "experts": 4,
        "local_experts": 2,
        "top_k": 3,
        "hidden": hidden,
        "intermediate": intermediate,
        "format": format,
        **more,
    }
    monkeypatch.setattr(HopperExperts, "configs", lambda *_: (Tiling(1, 2, 1, 2, 1), Tiling(1, 1, 4, 1, 2)))
    monkeypatch.setattr(HopperExperts, "combine", combine)
    monkeypatch.setattr(Experts, "rounds_to", fields["dtype"])
    assert disagreement(HopperExperts(**fields), Experts(**fields), [2, 12]) is None
