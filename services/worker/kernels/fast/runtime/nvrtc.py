"""Compiles and launches CUDA kernels. NVRTC comes with torch, so the host needs no compiler."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.jit.cache import KernelCache

_FOLDER = Path(__file__).parent


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None


def with_constants(file: Path, constants: Mapping[str, float]) -> str:
    lines = (
        f"constexpr {'float' if isinstance(value, float) else 'int'} {name} = {+value};\n"
        for name, value in constants.items()
    )
    return "".join(lines) + file.read_text()


def machine_code(source: str, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={architecture}".encode(), f"-I{_FOLDER}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            _checked(nvrtc.nvrtcGetProgramLog(program, log := b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))))
            raise RuntimeError(log.decode())
        _checked(nvrtc.nvrtcGetCUBIN(program, code := b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaKernel:
    """A kernel that is launched with PDL; see launch.py."""

    def __init__(self, source: str, name: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        from cuda.bindings import driver

        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        code = KernelCache(device).built(source, functools.partial(machine_code, source, architecture))
        self._function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(code)), name.encode()))
        max_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, max_shared, shared_bytes))
        self._early = driver.CUlaunchAttribute()
        self._early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._early.value.programmaticStreamSerializationAllowed = 1
        self._driver, self._threads, self._shared_bytes = driver, threads, shared_bytes

    def __call__(self, grid: tuple[int, int], *arguments: Tensor | int | None) -> None:
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, torch.cuda.current_stream().cuda_stream
        config.attrs, config.numAttrs = [self._early], 1
        values = tuple(each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in arguments)
        types = tuple(ctypes.c_int if isinstance(each, int) else ctypes.c_void_p for each in arguments)
        _checked(self._driver.cuLaunchKernelEx(config, self._function, (values, types), 0))
