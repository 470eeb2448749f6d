"""Settings of the collectives between a worker's ranks."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class CollectiveSettings:
    enable_symm_mem: bool = option(
        False,
        "Layers write the inputs of collectives straight into symmetric memory.",
        aliases=("--enable-torch-symm-mem",),
    )
    flashinfer_allreduce_fusion_backend: str = option(
        "auto",
        "`auto` times every all-reduce kernel at start. `trtllm` takes FlashInfer's fusion wherever it applies.",
        choices=("auto", "trtllm"),
    )
    enable_flashinfer_allreduce_fusion: bool = option(False, "Always on: fusion is used wherever it is fastest.")
    enforce_disable_flashinfer_allreduce_fusion: bool = option(
        False, "Never fuse the all-reduce with the norm, in FlashInfer's kernel or in trunkline's."
    )
    disable_custom_all_reduce: bool = option(False, "Use NCCL for every all-reduce.")
