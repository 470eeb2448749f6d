"""Loads a fast kernel without its start-up check, and corrects Triton's interpreter."""

from unittest import mock

import torch

from trunkline.worker.kernels.registry import DETERMINISTIC_GPU, kernel_paths, load_kernel


def fast_kernel(op, name):
    return load_kernel(op, (kernel_paths(op.name, DETERMINISTIC_GPU) | kernel_paths(op.name))[name])


def exact_rounding():
    """The interpreter's own conversion drops the carry when it rounds up to a power of two, and cuts bfloat16."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(data, source, target, rounding):
        if target.is_bf16() and source.is_fp32():
            return torch.tensor(data).view(torch.float32).bfloat16().view(torch.uint16).numpy()
        if not (source.is_fp8e4nv() or target.is_fp8e4nv()):
            return own(data, source, target, rounding)
        kinds = {8: torch.float8_e4m3fn, 16: torch.float16, 32: torch.float32}
        values = torch.tensor(data).view(kinds[source.primitive_bitwidth]).to(kinds[target.primitive_bitwidth])
        return (values.view(torch.uint8) if target.is_fp8e4nv() else values).numpy()

    return mock.patch.object(interpreter, "_convert_float", convert)
