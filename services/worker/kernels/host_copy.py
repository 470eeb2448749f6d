"""Asynchronous copies between the host and the device."""

from typing import Any

import torch
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor that `device` can read asynchronously. torch keeps pinned memory until its copies have run."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, which is valid once the work queued so far has ended."""
    return tensor.to("cpu", non_blocking=True, copy=True)
