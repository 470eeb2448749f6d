"""Fills in the settings that depend on the device or the model."""

import dataclasses
import json
import logging

import torch

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.table import REFERENCE
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layers.rope import longest_context

log = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CHUNK_BELOW_GIB = {20: 2048, 60: 4096, 160: 8192}
_LARGEST_CHUNK, _CPU_CHUNK = 16384, 512
_LEAST_LOGIT_ROWS = 128


def pick_device(settings: Settings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} sees no GPU")
    if settings.base_gpu_id >= torch.cuda.device_count():
        raise StartupError(f"--base-gpu-id {settings.base_gpu_id}: the last GPU is {torch.cuda.device_count() - 1}")
    torch.cuda.set_device(settings.base_gpu_id)
    return torch.device("cuda", settings.base_gpu_id)


def resolve(settings: Settings, config: Config, device: torch.device) -> tuple[Settings, Limits]:
    longest = longest_context(config)
    context = settings.context_length or longest
    if context > longest:
        raise StartupError(f"--context-length {context} is more than the model's {longest}")
    sequences = settings.max_running_requests or (256 if device.type == "cuda" else 64)
    chunk = _chunk_tokens(settings, device)
    resolved = dataclasses.replace(
        settings,
        device=device.type,
        dtype=_dtype(settings, config, device),
        context_length=context,
        max_running_requests=sequences,
        chunked_prefill_size=chunk,
    )
    return resolved, Limits(
        context, settings.page_size, sequences, chunk + sequences, max(sequences, _LEAST_LOGIT_ROWS)
    )


def requested_kernels(settings: Settings) -> dict[str, object]:
    requested: dict[str, object] = {}
    match settings.attention_backend:
        case "flashinfer" | "fa3":
            log.info("FlashInfer runs prefill attention; decode attention is trunkline's own")
            requested |= {"prefill_attention": "flashinfer"}
        case "triton":
            requested |= {"prefill_attention": "triton", "decode_attention": "triton"}
        case "torch_native":
            requested |= {"prefill_attention": REFERENCE, "decode_attention": REFERENCE}
    if settings.moe_runner_backend != "auto":
        requested["experts"] = REFERENCE if settings.moe_runner_backend == "torch_native" else "triton"
    return requested | json.loads(settings.kernels)


def _chunk_tokens(settings: Settings, device: torch.device) -> int:
    if settings.chunked_prefill_size == 0:
        raise StartupError("--chunked-prefill-size must be -1 or at least 1")
    if settings.chunked_prefill_size == -1:
        return settings.max_prefill_tokens
    if settings.chunked_prefill_size:
        return settings.chunked_prefill_size
    if device.type == "cpu":
        return _CPU_CHUNK
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    return next((chunk for bound, chunk in _CHUNK_BELOW_GIB.items() if gib < bound), _LARGEST_CHUNK)


def _dtype(settings: Settings, config: Config, device: torch.device) -> str:
    if settings.dtype != "auto":
        return _DTYPE_ALIASES.get(settings.dtype, settings.dtype)
    if device.type == "cpu":
        # Without these instructions bfloat16 products are emulated, and several times slower than float32.
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    stored = config.get(str, "dtype", "torch_dtype", default="bfloat16")
    return "float16" if stored == "float16" or torch.cuda.get_device_capability(device)[0] < 8 else "bfloat16"
