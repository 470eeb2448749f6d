"""Which kernel runs each op. A fast one is taken only after it has agreed with the reference at the model's shapes."""

import dataclasses
import importlib
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import torch

from trunkline.common.errors import StartupError
from trunkline.worker.kernels.check import disagreement, trial_sizes
from trunkline.worker.kernels.ops.base import Op
from trunkline.worker.kernels.verdicts import Verdicts

log = logging.getLogger(__name__)
OpT = TypeVar("OpT", bound=Op)

REFERENCE = "torch"
# For each op, its fast versions in order of preference, as "module.Class" under `fast`.
FAST_KERNELS: dict[str, dict[str, str]] = {
    "linear": {"cuda": "few_rows.CudaLinear", "triton": "linear.TritonLinear"},
    "swiglu": {"triton": "dense.TritonSwiGlu"},
    "add_norm": {"triton": "dense.TritonAddNorm"},
    "rope_store": {"triton": "rope.TritonRopeStore"},
    "gate_heads": {"triton": "rope.TritonGateHeads"},
    "decode_attention": {"gluon": "gluon_attention.GluonDecodeAttention", "triton": "attention.TritonDecodeAttention"},
    "prefill_attention": {
        "gluon": "gluon_attention.GluonPrefillAttention",
        "flashinfer": "flashinfer_attention.FlashInferPrefillAttention",
        "triton": "attention.TritonPrefillAttention",
    },
    "delta_decode": {"triton": "delta_decode.TritonDeltaDecode"},
    "delta_drafts": {"triton": "delta_decode.TritonDeltaDrafts"},
    "delta_prefill": {"triton": "delta_prefill.TritonDeltaPrefill"},
    "gated_add": {"triton": "shared_gate.TritonGatedAdd"},
    "route": {"triton": "route.TritonRoute"},
    "experts": {"cuda": "few_rows.CudaExperts", "triton": "experts.TritonExperts"},
    "sample": {"triton": "sampling.TritonSample"},
    "latent_attention": {"triton": "latent_attention.TritonLatentAttention"},
    "select_rows": {"triton": "select_rows.TritonSelectRows"},
    "norm_rope": {"triton": "latent_inputs.TritonNormRope"},
    "index_rope": {"triton": "latent_inputs.TritonIndexRope"},
    "grouped_linear": {"triton": "grouped_linear.TritonGroupedLinear"},
    "compress": {"triton": "latent_inputs.TritonCompress"},
    "hyper_connect": {"triton": "hyper.TritonHyperConnect"},
    "scored_route": {"triton": "scored_route.TritonScoredRoute"},
}
# These run only when they are asked for.
_ON_REQUEST = {
    "linear": {"flashinfer_trtllm": "blackwell_products.TrtllmLinear"},
    "decode_attention": {"trtllm_mha": "blackwell_attention.TrtllmDecodeAttention"},
    "prefill_attention": {"trtllm_mha": "blackwell_attention.TrtllmPrefillAttention"},
    "experts": {
        "flashinfer_trtllm": "blackwell_products.TrtllmExperts",
        "flashinfer_cutlass": "blackwell_products.CutlassExperts",
    },
}
_CPU_KERNELS = {
    "linear": {"c": "cpu.CpuLinear"},
    "experts": {"c": "cpu.CpuExperts"},
    "add_norm": {"c": "cpu.CpuAddNorm"},
    "rope_store": {"c": "cpu.CpuRopeStore"},
    "decode_attention": {"c": "cpu.CpuDecodeAttention"},
    "sample": {"c": "cpu.CpuSample"},
}
_CPU_TRIAL_SIZES = [1, 14]  # With more tokens these kernels repeat the same tiles, or call the reference.
_ALL_KERNELS = {
    op: kernels | _ON_REQUEST.get(op, {}) | _CPU_KERNELS.get(op, {}) for op, kernels in FAST_KERNELS.items()
}
_SEVERAL = "several kernels"
_IMPORTING = threading.Lock()  # Threads that enter Triton by different modules at once find it half made.


class _Refusal(str):
    """A kernel's own reason for declining a shape or a device, which is no fault."""


@dataclasses.dataclass(frozen=True)
class CrashGuard:
    """A kernel can kill its process. The supervisor then starts another, and tells it what was being checked."""

    crashed: tuple[str, ...] = ()
    announce: Callable[[str | None], None] = lambda _: None


def runs_fast_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def fast_kernel(op: OpT, name: str) -> OpT:
    return kernel_at(op, _ALL_KERNELS[op.name][name])


def kernel_at(op: OpT, place: str) -> OpT:
    module, _, kind = place.partition(".")
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    with _IMPORTING:
        kernels = importlib.import_module(f"trunkline.worker.kernels.fast.{module}")
    return cast(OpT, getattr(kernels, kind)(**fields))


class KernelTable:
    def __init__(self, requested: Mapping[str, object], guard: CrashGuard) -> None:
        for op, name in requested.items():
            if op not in FAST_KERNELS:
                raise StartupError(f"--kernels: there is no op {op!r}; the ops are {', '.join(FAST_KERNELS)}")
            if name not in (known := [*_ALL_KERNELS[op], REFERENCE]):
                raise StartupError(f"--kernels: {op} has no kernel {name!r}; it has {', '.join(known)}")
        self._requested = {op: str(name) for op, name in requested.items()}
        self._guard = guard
        self._most_tokens: dict[Op, int] = {}
        self._chosen: dict[Op, tuple[str, Op]] = {}
        self._failed: set[tuple[str, str]] = set()  # Names of an op and a kernel.
        self._dropped: set[tuple[str, str]] = set()

    def choose(self, op: OpT, most_tokens: int) -> OpT:
        """The kernel for `op`. Before `settle` it is the reference, and the call only notes what will be needed."""
        most_tokens = min(most_tokens, op.largest_trial or most_tokens)
        self._most_tokens[op] = max(most_tokens, self._most_tokens.get(op, 0))
        return cast(OpT, self._chosen[op][1]) if op in self._chosen else op

    def settle(self, holds_for_all: Callable[[bool], bool] | None = None) -> None:
        """`holds_for_all` asks the other ranks, if there are any."""
        ops = list(self._most_tokens)
        if self._guard.crashed or not any(runs_fast_kernels(op.device) for op in ops):
            chosen = list(map(self._pick, ops))
        else:
            # Side by side, because most of the time goes to compilers. After a crash, singly, to find the culprit.
            self._guard.announce(_SEVERAL)
            with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(ops[0].device,)) as pool:
                chosen = list(pool.map(self._pick, ops))
        self._chosen = dict(zip(ops, chosen, strict=True))
        self._guard.announce(None)
        if holds_for_all:
            self._drop_what_failed_anywhere(holds_for_all)
        log.info("Kernels: %s", ", ".join(f"{op}={name}" for op, name in self.choices.items()))

    @property
    def choices(self) -> dict[str, str]:
        names: dict[str, set[str]] = {}
        for op, (name, _) in self._chosen.items():
            names.setdefault(op.name, set()).add(name)
        return {op: "+".join(sorted(used)) for op, used in names.items()}

    @property
    def graph_safe(self) -> bool:
        """Prefill attention does not count: it always runs between graphs."""
        return all(kernel.graph_safe or kernel.name == "prefill_attention" for _, kernel in self._chosen.values())

    def _drop_what_failed_anywhere(self, holds_for_all: Callable[[bool], bool]) -> None:
        """Each rank routes and samples for itself, so all must round alike."""
        for op_name, names in FAST_KERNELS.items():
            for name in names | _CPU_KERNELS.get(op_name, {}):
                if not holds_for_all((op_name, name) not in self._failed):
                    log.warning("Passing over the %s kernel for %s on every rank", name, op_name)
                    self._dropped.add((op_name, name))
                    losers = [op for op, (used, _) in self._chosen.items() if (op.name, used) == (op_name, name)]
                    self._chosen |= {op: self._pick(op) for op in losers}
                    self._guard.announce(None)

    def _pick(self, op: Op) -> tuple[str, Op]:
        requested = self._requested.get(op.name)
        offered = FAST_KERNELS[op.name] if runs_fast_kernels(op.device) else _CPU_KERNELS.get(op.name, {})
        automatic = [name for name in offered if (op.name, name) not in self._dropped]
        for name in [requested] if requested else automatic:
            if name == REFERENCE:
                break
            outcome = self._try(op, name)
            if isinstance(outcome, Op):
                return name, outcome
            if requested:
                raise StartupError(f"The {name} kernel for {op.name} was asked for, but {outcome}")
            self._pass_over(op, name, outcome)
        return REFERENCE, op

    def _pass_over(self, op: Op, name: str, reason: str) -> None:
        level = logging.INFO if isinstance(reason, _Refusal) else logging.WARNING
        if level == logging.WARNING:
            self._failed.add((op.name, name))
        log.log(level, "Passing over the %s kernel for %s: %s", name, op.name, reason)

    def _try(self, op: Op, name: str) -> Op | str:
        """The kernel, or what is wrong with it."""
        is_for_cpu = name in _CPU_KERNELS.get(op.name, {})
        if is_for_cpu == runs_fast_kernels(op.device):
            return "it runs only on a CPU" if is_for_cpu else "it needs a GPU"
        return self._check(op, name, _ALL_KERNELS[op.name][name])

    def _check(self, op: Op, name: str, place: str) -> Op | str:
        is_for_cpu = not runs_fast_kernels(op.device)
        on_any_gpu = dataclasses.replace(op, device=torch.device(op.device.type))
        label = f"{name} for {on_any_gpu!r} up to {self._most_tokens[op]} tokens"
        if label in self._guard.crashed:
            return "it crashed when it was checked"
        if self._guard.crashed:
            self._guard.announce(label)
        try:
            kernel, verdicts = kernel_at(op, place), Verdicts(op.device)
            if refusal := kernel.refusal():
                return _Refusal(refusal)
            # A kernel that has passed still runs once: its compiler or its build may be gone.
            sizes = _CPU_TRIAL_SIZES if is_for_cpu else trial_sizes(self._most_tokens[op])
            if fault := self._fault(kernel, op, [1] if verdicts.has_passed(label) else sizes):
                return fault
            verdicts.record_pass(label)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not is_for_cpu:
                torch.cuda.synchronize(op.device)  # Raises if the fault has broken the CUDA context.
            log.debug("%s failed", label, exc_info=True)
            return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return kernel

    def _fault(self, kernel: Op, op: Op, sizes: list[int]) -> str | None:
        return disagreement(kernel, op, sizes)
