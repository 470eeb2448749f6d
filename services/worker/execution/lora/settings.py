"""Resolves the flags of LoRA, which depend on the adapters that are loaded at the start."""

import dataclasses

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate_lora
from trunkline.common.settings import Settings
from trunkline.worker.checkpoints.peft import PeftAdapter, read_adapter
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import MLP_MODULES
from trunkline.worker.layers.lora import ALL_MODULES, AUTO_MODULES, EXPERTS, LoraLimits, module_path

_MIN_DEFAULT_RANK = 16


def resolve_lora(settings: Settings) -> tuple[Settings, LoraLimits | None]:
    if not settings.serves_lora:
        return settings, None
    if settings.enable_deterministic_inference:
        raise StartupError("--enable-deterministic-inference does not work with --enable-lora or --lora-paths")
    initial = {} if settings.max_lora_rank and settings.lora_target_modules else settings.initial_loras
    adapters = [_read_initial(name, path, settings) for name, path in initial.items()]
    rank = settings.max_lora_rank or max([_MIN_DEFAULT_RANK, *map(_highest_rank, adapters)])
    modules = settings.lora_target_modules or tuple(sorted(set().union(*map(_changed, adapters)))) or (AUTO_MODULES,)
    not_on_experts = ""
    if settings.enable_eplb or settings.moe_a2a_backend == "deepep":
        not_on_experts = "--enable-eplb" if settings.enable_eplb else "--moe-a2a-backend deepep"
        if EXPERTS in modules:
            raise StartupError(f"LoRA on experts does not work with {not_on_experts}")
    resolved = dataclasses.replace(settings, max_lora_rank=rank, lora_target_modules=modules)
    return resolved, LoraLimits(settings.max_loras_per_batch, rank, modules, not_on_experts)


def require_lora_targets(whole: Builder) -> None:
    """`whole` has built every layer."""
    if (limits := whole.limits.lora) and (unknown := sorted(set(limits.modules) - whole.lora.matched)):
        raise StartupError(f"--lora-target-modules or --lora-paths: LoRA cannot change {unknown[0]} in this model")


def _read_initial(name: str, path: str, settings: Settings) -> PeftAdapter:
    try:
        return read_adapter(locate_lora(path), may_be_dummy=settings.load_format == "dummy")
    except StartupError as error:
        raise StartupError(f"--lora-paths {name}: {error}") from None


def _highest_rank(adapter: PeftAdapter) -> int:
    """The experts' gate_up_proj has room for twice the rank, since it is two modules."""
    config = adapter.config
    return max(
        [config.r, *(-(-r // 2) if key.endswith(r"\.gate_up_proj") else r for key, r in config.rank_pattern.items())]
    )


def _changed(adapter: PeftAdapter) -> set[str]:
    names = [path.name for pair in adapter.pairs if (path := module_path(pair.module))]
    if adapter.stored is None:
        modules = adapter.config.target_modules
        names = [*([ALL_MODULES] if isinstance(modules, str) else modules), *adapter.config.target_parameters]
    return {*map(_target_name, names)}


def _target_name(module: str) -> str:
    """The names of an MLP's modules keep their parent's, or else they would include the experts."""
    parts = module.removesuffix(".base_layer").split(".")
    if EXPERTS in parts:
        return EXPERTS
    return ".".join(parts[-2:]) if parts[-1] in (*MLP_MODULES, "gate_up_proj") else parts[-1]
