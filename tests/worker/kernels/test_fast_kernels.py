"""Fast kernels against their references: small shapes in Triton's interpreter, and real ones on a GPU."""

import pytest
import torch

from trunkline.worker.kernels.check import disagreement, trial_sizes
from trunkline.worker.kernels.ops.attention import DecodeAttention, GateHeads, PrefillAttention, RopeStore
from trunkline.worker.kernels.ops.delta_net import DeltaDecode, DeltaPrefill
from trunkline.worker.kernels.ops.dense import AddNorm, Linear, SwiGlu
from trunkline.worker.kernels.ops.formats import Format
from trunkline.worker.kernels.ops.moe import Activation, Experts, Route
from trunkline.worker.kernels.ops.sampling import Sample
from trunkline.worker.kernels.ops.shared_gate import GatedAdd
from trunkline.worker.kernels.table import FAST_KERNELS, fast_kernel

triton = pytest.importorskip("triton")


def heads(heads, kv_heads, head_dim, page_tokens=16):
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_tokens": page_tokens}


def experts(experts, top_k, hidden, width, **more):
    return {"experts": experts, "held": experts, "top_k": top_k, "hidden": hidden, "width": width, **more}


FP8, NVFP4 = Format("fp8", 128), Format("nvfp4", 16)
GPT_OSS = {"format": Format("mxfp4", 32), "has_bias": True, "activation": Activation(7.0, 1.702, 1.0)}


def delta(key_heads, heads, key_dim, value_dim, taps=4, memory_dtype=torch.float32):
    return {**locals(), "eps": 1e-6}


WINDOWED, FP8_CACHE = {"window": 128, "has_sinks": True}, {"cache_dtype": torch.float8_e4m3fn}
GATED = {"norm_eps": 1e-6, "gain_offset": 1.0, "gated": True}
SMALL = [
    (Linear, {"inputs": 96, "outputs": 37, "has_bias": True, "out_dtype": torch.float32}, [1, 3, 20]),
    (Linear, {"inputs": 256, "outputs": 72, "format": Format("fp8", 64), "out_dtype": torch.float32}, [1, 3, 260]),
    (Linear, {"inputs": 256, "outputs": 20, "format": NVFP4, "has_bias": True, "out_dtype": torch.float32}, [1, 3]),
    (SwiGlu, {"width": 1100}, [2]),
    (AddNorm, {"width": 72, "eps": 1e-5}, [3]),
    (RopeStore, {**heads(6, 3, 48, 4), "norm_eps": 1e-6}, [5]),
    (RopeStore, {**heads(2, 2, 16), "norm_eps": None}, [2]),
    (RopeStore, {**heads(3, 1, 32), **GATED, "unrotated": 24}, [2]),
    (RopeStore, {**heads(2, 1, 32), "norm_eps": None, **FP8_CACHE}, [2]),
    (GateHeads, {"heads": 3, "head_dim": 48}, [2]),
    (DecodeAttention, {**heads(6, 2, 48, 5), "scale": 0.1}, [1, 3]),
    (PrefillAttention, {**heads(2, 1, 32), "scale": 0.2}, [1, 200]),
    (DecodeAttention, {**heads(2, 1, 64), "scale": 0.1, **WINDOWED, **FP8_CACHE}, [2, 17]),
    (PrefillAttention, {**heads(2, 1, 16), "scale": 0.2, **WINDOWED, **FP8_CACHE}, [100]),
    (Route, {"experts": 12, "top_k": 3, "renormalize": True}, [20]),
    (Route, {"experts": 8, "top_k": 8, "renormalize": False}, [3]),
    (Experts, experts(6, 3, 32, 16), [1, 12, 40, 120]),
    (Experts, experts(8, 2, 64, 64, held=4, format=Format("fp8", 32)), [1, 5, 90]),
    (Experts, experts(4, 1, 64, 32, format=NVFP4), [1, 5]),
    (Experts, experts(4, 2, 32, 32, held=2, **GPT_OSS), [1, 30]),
    (DeltaDecode, delta(2, 4, 16, 64), [3]),
    (DeltaDecode, delta(1, 1, 32, 16, 3, torch.float16), [1]),
    (DeltaPrefill, delta(2, 4, 32, 16), [4]),
    (DeltaPrefill, delta(1, 1, 16, 128, 3), [200]),
    (GatedAdd, {"width": 72}, [3]),
    (Sample, {"vocabulary": 5300}, [11]),
]
REAL = [
    (Linear, {"inputs": 2048, "outputs": 5120, "has_bias": False, "out_dtype": torch.bfloat16}, 8448),
    (Linear, {"inputs": 576, "outputs": 49155, "has_bias": True, "out_dtype": torch.float32}, 256),
    (Linear, {"inputs": 4096, "outputs": 2048, "format": FP8, "out_dtype": torch.bfloat16}, 8448),
    (Linear, {"inputs": 2048, "outputs": 5120, "format": NVFP4, "out_dtype": torch.bfloat16}, 8448),
    (SwiGlu, {"width": 1536}, 8448),
    (AddNorm, {"width": 2048, "eps": 1e-6}, 8448),
    (RopeStore, {**heads(32, 4, 128), "norm_eps": 1e-6}, 8448),
    (GateHeads, {"heads": 16, "head_dim": 256}, 8448),
    (DecodeAttention, {**heads(32, 4, 128), "scale": 128**-0.5}, 256),
    (DecodeAttention, {**heads(9, 3, 64, 1), "scale": 0.125}, 600),
    (PrefillAttention, {**heads(32, 4, 128), "scale": 128**-0.5}, 8448),
    (RopeStore, {**heads(16, 2, 256), **GATED, "unrotated": 192, **FP8_CACHE}, 8448),
    (DecodeAttention, {**heads(16, 2, 256), "scale": 1 / 16}, 256),
    (DecodeAttention, {**heads(64, 8, 64), "scale": 0.125, **WINDOWED, **FP8_CACHE}, 256),
    (Route, {"experts": 128, "top_k": 8, "renormalize": True}, 8448),
    (Experts, experts(128, 8, 2048, 768), 8448),
    (Experts, experts(32, 8, 1024, 512, held=16), 8448),
    (Experts, experts(128, 8, 2048, 768, format=FP8), 8448),
    (Experts, experts(32, 8, 2048, 192, format=Format("fp8", 64)), 1000),
    (Experts, experts(128, 8, 2048, 768, format=NVFP4), 8448),
    (Experts, experts(32, 4, 2880, 2880, **GPT_OSS), 8448),
    (DeltaDecode, delta(16, 32, 128, 128), 256),
    (DeltaDecode, delta(4, 8, 128, 128, 4, torch.bfloat16), 256),
    (DeltaPrefill, delta(16, 32, 128, 128), 8448),
    (GatedAdd, {"width": 2048}, 8448),
    (Sample, {"vocabulary": 151936}, 256),
]


def name_of(value):
    return getattr(value, "name", "")


@pytest.fixture
def exact_fp8(monkeypatch):
    """The interpreter's own conversion drops the carry when it rounds up to a power of two."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(data, source, target, rounding):
        if not (source.is_fp8e4nv() or target.is_fp8e4nv()):
            return own(data, source, target, rounding)
        kinds = {8: torch.float8_e4m3fn, 16: torch.float16, 32: torch.float32}
        values = torch.tensor(data).view(kinds[source.primitive_bitwidth]).to(kinds[target.primitive_bitwidth])
        return (values.view(torch.uint8) if target.is_fp8e4nv() else values).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def test_every_fast_kernel_is_tested():
    assert (
        {kind.name for kind, *_ in SMALL}
        == {kind.name for kind, *_ in REAL}
        == {op for op, fast in FAST_KERNELS.items() if fast}
    )


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for machines without a GPU")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
@pytest.mark.parametrize(("kind", "shapes", "sizes"), SMALL, ids=name_of)
def test_in_the_interpreter(kind, shapes, sizes, exact_fp8):
    reference = kind(dtype=torch.float32, device=torch.device("cpu"), **shapes)
    assert disagreement(fast_kernel(reference, "triton"), reference, sizes) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "shapes", "most_tokens"), REAL, ids=name_of)
def test_on_the_gpu(kind, shapes, most_tokens):
    reference = kind(dtype=torch.bfloat16, device=torch.device("cuda", 0), **shapes)
    for name in FAST_KERNELS[kind.name]:
        kernel = fast_kernel(reference, name)
        assert kernel.refusal() is None
        assert disagreement(kernel, reference, trial_sizes(most_tokens)) is None, name
