import shutil

import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.attention import DecodeAttention, RopeStore
from trunkline.worker.kernels.ops.dense import AddNorm, GemmOp
from trunkline.worker.kernels.ops.moe import Activation, Experts
from trunkline.worker.kernels.ops.sampling import SampleOp
from trunkline.worker.kernels.table import CrashGuard, KernelTable

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
CPU, SIZES = torch.device("cpu"), [*range(1, 12), 16, 64, 65, 320, 350]


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def ops(dtype):
    common = {"dtype": dtype, "device": CPU}
    yield GemmOp(inputs=48, outputs=5, out_dtype=dtype, has_bias=True, **common)
    yield GemmOp(inputs=272, outputs=515, out_dtype=torch.float32, **common)
    yield Experts(experts=8, local_experts=8, top_k=3, hidden=80, intermediate=144, **common)
    yield Experts(
        experts=12, local_experts=4, top_k=2, hidden=32, intermediate=16, activation=Activation(2.0, 1.7, 1.0), **common
    )
    yield DecodeAttention(heads=6, kv_heads=2, head_dim=48, page_tokens=5, scale=0.2, **common)
    yield AddNorm(dim=80, eps=0.1, norm_offset=1.0, **common)
    heads = {"heads": 6, "kv_heads": 2, "head_dim": 48, "page_tokens": 5, **common}
    yield RopeStore(norm_eps=None, **heads)
    yield RopeStore(norm_eps=0.1, norm_offset=1.0, unrotated=36, gated=True, **heads)
    yield SampleOp(vocab_size=1001, **common)


@pytest.mark.parametrize("op", [*ops(torch.float32), *ops(torch.bfloat16)])
def test_kernels_agree_with_torch(op):
    kernel = fast_kernel(op, "c")
    assert kernel.unsupported_reason() is None
    assert disagreement(kernel, op, SIZES) is None


@pytest.mark.parametrize(("has_compiler", "choice"), [(True, "c"), (False, "torch")])
def test_torch_runs_where_there_is_no_compiler(monkeypatch, tmp_path, has_compiler, choice):
    if not has_compiler:
        monkeypatch.setenv("PATH", str(tmp_path))
    table = KernelTable({}, CrashGuard())
    table.choose(next(ops(torch.float32)), 100)
    table.select()
    assert table.choices == {"linear": choice}
