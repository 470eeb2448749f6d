"""Settings of the prefix cache's host and disk tiers."""

from dataclasses import dataclass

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

    @property
    def asks_for_tiers(self) -> bool:
        flags = self.enable_hierarchical_cache, self.hicache_ratio, self.hicache_size, self.hicache_storage_backend
        return any(flags)
