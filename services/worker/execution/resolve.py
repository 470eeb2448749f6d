"""Fills in the settings that depend on the device or the model."""

import dataclasses
import json
import logging
import os
from typing import NamedTuple

import torch

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.specs import AttentionSpec, CompressedSpec, GqaSpec, MlaSpec, ModelSpec
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import MTP_ALGORITHMS, resolve_speculation
from trunkline.common.settings.tiers import hisparse_config
from trunkline.worker.execution.lora.settings import resolve_lora
from trunkline.worker.kernels.table import REFERENCE
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layout import ParallelLayout, RankInfo

log = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CHUNK_BELOW_GIB = {20: 2048, 60: 4096, 160: 8192}
_LARGEST_CHUNK, _CPU_CHUNK = 16384, 512
_MIN_LOGIT_ROWS = 128


class DeviceTraits(NamedTuple):
    """What defaults depend on. `trunkline check` can describe a GPU that is not there."""

    type: str
    memory_bytes: int = 0
    capability: tuple[int, int] | None = None


def traits_of(device: torch.device) -> DeviceTraits:
    if device.type != "cuda":
        return DeviceTraits(device.type)
    properties = torch.cuda.get_device_properties(device)
    return DeviceTraits(device.type, properties.total_memory, (properties.major, properties.minor))


def ranks_sharing_memory(settings: Settings, device: torch.device) -> int:
    return _ranks_on_node(settings) if device.type == "cpu" or settings.gpu_id_step == 0 else 1


def _ranks_on_node(settings: Settings) -> int:
    return settings.node_ranks * settings.dp_size


def pick_device(settings: Settings, rank_info: RankInfo) -> torch.device:
    ranks = _ranks_on_node(settings)
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} sees no GPU")
    first, step, gpus = settings.base_gpu_id, settings.gpu_id_step, torch.cuda.device_count()
    if first >= gpus:
        raise StartupError(f"--base-gpu-id {first}: the last GPU is {gpus - 1}")
    if first + (ranks - 1) * step >= gpus:
        room, stages = len(range(first, gpus, step)), "--pp-size times " if settings.pp_size > 1 else ""
        raise StartupError(
            f"Too few GPUs: this machine would run {ranks} ranks, and has GPUs for {room}. "
            f"--tp-size times {stages}--dp-size can be at most {room * settings.nnodes}"
        )
    if step == 0 and ranks > 1:
        # NCCL accepts ranks on one GPU if it believes that they are on separate hosts.
        os.environ.update(
            NCCL_HOSTID=f"trunkline-{rank_info.world_rank}",
            NCCL_SOCKET_IFNAME="lo",
            TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
        )
    if settings.enable_symm_mem:
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "1")  # NCCL's windows need it.
    torch.cuda.set_device(first + rank_info.gpu)
    # cuDNN builds a plan for each new shape, which takes the reference attention a tenth of a second each time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", first + rank_info.gpu)


def resolve(
    settings: Settings, config: Config, longest: int, device: DeviceTraits, layout: ParallelLayout
) -> tuple[Settings, Limits]:
    """`longest` is the model's context. The resolved request and chunk limits are those of one attention group."""
    groups = layout.attn_dp
    settings, lora = resolve_lora(settings)
    context = settings.context_length or longest
    if context > longest:
        raise StartupError(f"--context-length {context} is more than the model's {longest}")
    if settings.max_running_requests:
        sequences = -(-settings.max_running_requests // groups)
    else:
        sequences = 256 if device.type == "cuda" else 64
    chunk = -(-_chunk_tokens(settings, device) // groups)
    resolved = dataclasses.replace(
        resolve_speculation(settings, settings.model_path),
        device=device.type,
        dtype=_dtype(settings, config, device),
        context_length=context,
        max_running_requests=sequences,
        chunked_prefill_size=chunk,
    )
    drafting = min(sequences, settings.speculative_max_batch_size) if settings.drafts else 0
    verified = drafting * (1 + settings.drafts)
    tokens = chunk + max(sequences, verified)
    return resolved, Limits(
        context_length=context,
        page_tokens=settings.page_size,
        sequences=sequences,
        step_tokens=tokens,
        expert_tokens=-(-tokens // layout.group_ranks) * layout.tp,
        logit_rows=max(sequences + verified, _MIN_LOGIT_ROWS),
        kv_cache_dtype=settings.kv_cache_dtype,
        converts_fp8=(device.capability or (0, 0)) >= (8, 9),
        mamba_ssm_dtype=settings.mamba_ssm_dtype,
        drafts=settings.drafts,
        draft_counts=settings.draft_counts,
        drafting_sequences=drafting,
        needs_draft_head=resolved.speculative_algorithm in MTP_ALGORITHMS,
        deterministic=settings.enable_deterministic_inference,
        lora=lora,
        buffered=1 / hisparse_config(settings).host_to_device_ratio if settings.enable_hisparse else 0.0,
        rebalances=settings.enable_eplb,
        redundant_experts=settings.ep_num_redundant_experts,
    )


def require_draft_head(settings: Settings, limits: Limits, draft_head: object) -> None:
    if limits.needs_draft_head and not draft_head:
        raise StartupError(
            f"--speculative-algorithm {settings.speculative_algorithm}: this checkpoint has no MTP head; "
            "NGRAM works with any model"
        )


def require_divisible_context(spec: ModelSpec, layout: ParallelLayout) -> None:
    attentions = [attention for attention, _ in spec.layers if attention]
    if layout.attn_cp > 1 and not all(isinstance(each, GqaSpec | MlaSpec | CompressedSpec) for each in attentions):
        raise StartupError(
            f"--attn-cp-size: {spec.model_type} has linear attention, whose recurrent state takes a prompt's tokens in "
            "order. Use --tp-size or --pp-size"
        )
    if layout.dcp > 1 and not any(isinstance(each, MlaSpec) or _is_sparse(each) for each in attentions):
        raise StartupError(f"--dcp-size is not for {spec.model_type}, whose KV cache has heads that --tp-size divides")


def require_sparse_attention(spec: ModelSpec, settings: Settings) -> None:
    indexers = [each.indexer for each, _ in spec.layers if isinstance(each, MlaSpec | CompressedSpec)]
    if settings.enable_hisparse and not any(indexer and indexer.group == 1 for indexer in indexers):
        raise StartupError(
            f"--enable-hisparse is not for {spec.model_type}. It needs MLA or compressed attention with an indexer "
            "that selects single entries, as in DeepSeek-V3.2, DeepSeek-V4 and GLM-5"
        )


def _is_sparse(attention: AttentionSpec) -> bool:
    return isinstance(attention, MlaSpec | CompressedSpec) and attention.indexer is not None


def requested_kernels(settings: Settings) -> dict[str, object]:
    requested: dict[str, object] = {}
    match settings.attention_backend:
        case "flashinfer" | "fa3":
            log.info("FlashInfer runs prefill attention; decode attention is trunkline's own")
            requested |= {"prefill_attention": "flashinfer"}
        case "triton" | "trtllm_mha" as name:
            requested |= {"prefill_attention": name, "decode_attention": name}
        case "torch_native":
            requested |= {"prefill_attention": REFERENCE, "decode_attention": REFERENCE}
    for op, backend in (("experts", settings.moe_runner_backend), ("linear", settings.fp8_gemm_backend)):
        if backend != "auto":
            requested[op] = REFERENCE if backend == "torch_native" else backend
    requested |= json.loads(settings.kernels)
    for collective in ("all_reduce", "all_to_all"):  # The communicator's choices.
        requested.pop(collective, None)
    return requested


def _chunk_tokens(settings: Settings, device: DeviceTraits) -> int:
    if settings.chunked_prefill_size == 0:
        raise StartupError("--chunked-prefill-size must be -1 or at least 1")
    if settings.chunked_prefill_size == -1:
        return settings.max_prefill_tokens
    if settings.chunked_prefill_size:
        return settings.chunked_prefill_size
    if device.type == "cpu":
        return _CPU_CHUNK
    gib = device.memory_bytes / 2**30
    return next((chunk for bound, chunk in _CHUNK_BELOW_GIB.items() if gib < bound), _LARGEST_CHUNK)


def _dtype(settings: Settings, config: Config, device: DeviceTraits) -> str:
    if settings.dtype != "auto":
        return _DTYPE_ALIASES.get(settings.dtype, settings.dtype)
    if device.capability is None:
        # Without these instructions bfloat16 GEMMs are emulated, and several times slower than float32.
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    stored = config.get(str, "dtype", "torch_dtype", default="bfloat16")
    return "float16" if stored == "float16" or device.capability[0] < 8 else "bfloat16"
