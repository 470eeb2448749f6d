"""Checks and downloads that run before a service starts, so that a mistake shows at once."""

import ctypes
import functools
import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from trunkline.cli.check.findings import require_servable
from trunkline.common import model_files
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.settings.tiers import hisparse_config

_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}

logger = logging.getLogger(__name__)


def reachable_host(settings: Settings) -> str:
    return _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)


def check_worker_flags(settings: Settings) -> None:
    """Refuses flags that cannot work together or on this machine, and warns of those that have no effect."""
    check_worker_settings(settings)
    check_machine(settings)


def check_worker_settings(settings: Settings) -> None:
    _check_deterministic_flags(resolve_parallel(settings))
    _check_disaggregation(settings)
    _check_tiers(settings)
    _check_hisparse(settings)
    _check_loras(settings)


def check_machine(settings: Settings) -> None:
    if settings.device == "cpu" or not importlib.util.find_spec("triton"):
        return
    if (problem := _triton_toolchain_problem()) and (settings.device == "cuda" or _has_gpu()):
        raise StartupError(
            f"Triton needs a C compiler and Python.h to run the GPU kernels, but {problem}. Install them "
            "(on Debian and Ubuntu: apt-get install gcc python3-dev), or name a compiler in CC"
        )


def _triton_toolchain_problem() -> str | None:
    """Looks for the compiler and the headers where Triton does."""
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "there is neither gcc nor clang"
    headers = sysconfig.get_paths(scheme=sysconfig.get_default_scheme().replace("_local", "_prefix"))["include"]
    command = [compiler, "-E", "-x", "c", f"-I{headers}", "-"]
    try:
        run = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"{compiler} cannot be run: {error.strerror}"
    return f"{compiler} says: {' '.join(run.stderr.split())[:200]}" if run.returncode else None


def _has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _check_deterministic_flags(settings: Settings) -> None:
    if not settings.enable_deterministic_inference:
        return
    backends = ("attention_backend", "moe_runner_backend", "fp8_gemm_backend")
    obstacles = {
        "--enable-eplb: moving an expert to another rank changes the order of a sum": settings.enable_eplb,
        "--attn-cp-size": settings.attn_cp_size > 1,
        "--dcp-size": settings.dcp_size > 1,
        "--moe-a2a-backend deepep: use all_to_all": settings.moe_a2a_backend == "deepep",
        "--kernels: it has kernels of its own": json.loads(settings.kernels),
        **{
            f"--{name.replace('_', '-')}: it has kernels of its own": getattr(settings, name) != "auto"
            for name in backends
        },
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise StartupError(f"--enable-deterministic-inference cannot be promised with {obstacle}")


def _check_tiers(settings: Settings) -> None:
    if bool(settings.hicache_storage_backend) != bool(settings.hicache_storage_dir):
        raise StartupError("The disk tier needs both --hicache-storage-backend file and --hicache-storage-dir")
    if settings.asks_for_tiers and (settings.disable_hierarchical_cache or settings.disable_radix_cache):
        flag = "--disable-radix-cache" if settings.disable_radix_cache else "--disable-hierarchical-cache"
        raise StartupError(f"{flag} rules out --enable-hierarchical-cache and the --hicache flags")


def _check_hisparse(settings: Settings) -> None:
    hisparse_config(settings)
    if settings.enable_hisparse and settings.asks_for_tiers:
        raise StartupError("--enable-hisparse takes the host tier's memory, so it rules out the host and disk tiers")
    if settings.enable_hisparse and settings.enable_memory_saver:
        raise StartupError("--enable-hisparse rules out --enable-memory-saver: its host memory cannot be released")


def _check_loras(settings: Settings) -> None:
    if (name := settings.served_model_name or settings.model_path) in settings.initial_loras:
        raise StartupError(f"--lora-paths gives an adapter the model's own name, {name!r}")


def _check_disaggregation(settings: Settings) -> None:
    mode, backend = settings.disaggregation_mode, settings.disaggregation_transfer_backend
    if not settings.transfers_kv:
        if backend != "grpc" or settings.disaggregation_ib_device or settings.disaggregation_bootstrap_port:
            logger.warning("The --disaggregation flags do nothing without --disaggregation-mode")
        return
    if not settings.redis_url:
        raise StartupError(f"--disaggregation-mode {mode} is for a fleet: run `trunkline worker` with --redis-url")
    if settings.nnodes > 1:
        raise StartupError(f"--disaggregation-mode {mode} needs all of a worker's ranks on one node")
    if mode == "prefill" and settings.dcp_size > 1:
        raise StartupError("--dcp-size is for decode workers: with it, no rank has a whole page to send")
    if mode == "decode" and settings.disable_radix_cache:
        raise StartupError("--disaggregation-mode decode receives into the prefix cache: drop --disable-radix-cache")
    if backend.startswith("mooncake"):
        logger.warning("gRPC is used in place of --disaggregation-transfer-backend %s. For RDMA, choose nixl", backend)
    if settings.disaggregation_bootstrap_port is not None:
        logger.warning("--port is used in place of --disaggregation-bootstrap-port")
    if settings.disaggregation_ib_device and not settings.uses_nixl:
        logger.warning("--disaggregation-ib-device does nothing without --disaggregation-transfer-backend nixl")
    if settings.uses_nixl and (settings.grpc_secret or settings.grpc_tls_cert):
        logger.warning("NIXL's connections have neither --grpc-secret nor TLS")


def fetch_files(settings: Settings, *, weights: bool) -> Path | None:
    """Completes the downloads, which others may share. Returns the tokenizer's folder, if one is to be loaded."""
    check = functools.partial(_check_before_download, settings)
    needs_weights = weights and settings.load_format != "dummy"
    if weights and settings.separate_draft_model:
        model_files.fetch(settings.separate_draft_model, None, weights=needs_weights)
    for path in settings.initial_loras.values() if weights else ():
        model_files.locate_lora(path)
    folder = model_files.fetch(settings.model_path, settings.revision, weights=needs_weights, before_weights=check)
    if weights:
        _require_config(settings, folder)
    # The tokenizer service reads config.json too, and would otherwise be the first to fail on it.
    model_files.read_json_if_present(folder / "config.json")
    if settings.skip_tokenizer_init:
        return None
    if settings.tokenizer_path:
        folder = model_files.fetch(settings.tokenizer_path, None, weights=False)
        model_files.read_json_if_present(folder / "config.json")
    return folder


def fetch_config(settings: Settings) -> Path:
    """The model's folder, with all but its weights."""
    _require_config(settings, folder := model_files.fetch(settings.model_path, settings.revision, weights=False))
    return folder


def _check_before_download(settings: Settings, folder: Path) -> None:
    """Skipped if the weights are on disk already, since the worker then makes these checks as its first step."""
    _require_config(settings, folder)
    require_servable(settings, folder)


def _require_config(settings: Settings, folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise StartupError(f"the model {settings.model_path!r} has no config.json")
