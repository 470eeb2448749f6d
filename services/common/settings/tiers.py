"""Settings of the prefix cache's host and disk tiers, and of HiSparse."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class TierSettings:
    enable_hierarchical_cache: bool = option(
        False,
        "Keep evicted KV cache in host memory. On a GPU that is the default, unless `--enable-memory-saver` is set.",
    )
    disable_hierarchical_cache: bool = option(False, "Keep no KV cache in host memory or on disk.")
    hicache_ratio: float | None = option(
        None,
        "The host tier's size, as a multiple of the device's KV cache. By default 2 on a CPU, and on a GPU half of its "
        "share of the machine's memory.",
        minimum=0.01,
    )
    hicache_size: float = option(
        0.0, "The host tier's size for each rank, in GB. Unless it is 0, it overrides `--hicache-ratio`.", minimum=0
    )
    hicache_storage_backend: str | None = option(
        None, "`file` also keeps the KV cache on disk, in `--hicache-storage-dir`.", choices=("file",)
    )
    hicache_storage_dir: str | None = option(None, "The disk tier's folder. Workers of one user may share it.")
    hicache_storage_size: float = option(
        100.0, "The limit on the disk tier's size in GB, for all workers that share its folder.", minimum=0.001
    )
    enable_hisparse: bool = option(
        False, "For sparse attention: keep the attended entries in host memory, and only recent ones on the device."
    )
    hisparse_config: str = option(
        "{}",
        "`host_to_device_ratio` is the entries on the host for each in the device's buffer, by default 10. "
        "`host_pool_gib` limits each rank's host memory.",
        is_json_object=True,
    )

    @property
    def asks_for_tiers(self) -> bool:
        flags = self.enable_hierarchical_cache, self.hicache_ratio, self.hicache_size, self.hicache_storage_backend
        return any(flags)


class HisparseConfig(msgspec.Struct):
    """SGLang's other keys are passed over. The model has its `top_k`, and there is no buffer for each sequence."""

    host_to_device_ratio: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = 10.0
    host_pool_gib: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None


def hisparse_config(settings: TierSettings) -> HisparseConfig:
    try:
        return msgspec.json.decode(settings.hisparse_config, type=HisparseConfig)
    except msgspec.DecodeError as error:
        raise StartupError(f"--hisparse-config: {error}") from None
