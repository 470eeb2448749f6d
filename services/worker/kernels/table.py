"""Which kernel runs each op. A fast one is taken only after it has agreed with the reference at the model's shapes."""

import contextlib
import dataclasses
import importlib
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import torch

from trunkline.common.errors import StartupError
from trunkline.worker.jit.cache import KernelCache, check_triton_cache
from trunkline.worker.kernels.check import disagreement, trial_sizes
from trunkline.worker.kernels.ops.base import Op

log = logging.getLogger(__name__)
OpT = TypeVar("OpT", bound=Op)

REFERENCE = "torch"
# For each op, its fast versions in order of preference, as "module.Class" under `fast`.
FAST_KERNELS: dict[str, dict[str, str]] = {
    "linear": {"hopper": "gemm.hopper.HopperLinear", "triton": "gemm.triton.TritonLinear"},
    "swiglu": {"triton": "norm_activation.TritonSwiGlu"},
    "add_norm": {"triton": "norm_activation.TritonAddNorm"},
    "rope_store": {"triton": "attention.rope.TritonRopeStore"},
    "gate_heads": {"triton": "attention.rope.TritonGateHeads"},
    "decode_attention": {
        "gluon": "attention.gluon_decode.GluonDecodeAttention",
        "triton": "attention.triton.TritonDecodeAttention",
    },
    "prefill_attention": {
        "gluon": "attention.gluon_prefill.GluonPrefillAttention",
        "flashinfer": "attention.flashinfer.FlashInferPrefillAttention",
        "triton": "attention.triton.TritonPrefillAttention",
    },
    "delta_decode": {"triton": "gated_delta_net.decode.TritonDeltaDecode"},
    "delta_drafts": {"triton": "gated_delta_net.decode.TritonDeltaDrafts"},
    "delta_prefill": {"triton": "gated_delta_net.prefill.TritonDeltaPrefill"},
    "gated_add": {"triton": "moe.shared_gate.TritonGatedAdd"},
    "route": {"triton": "moe.topk_softmax.TritonRoute"},
    "experts": {"hopper": "gemm.hopper.HopperExperts", "triton": "moe.experts.TritonExperts"},
    "sample": {"triton": "sampling.TritonSample"},
    "latent_attention": {"triton": "mla.attention.TritonLatentAttention"},
    "select_rows": {"triton": "mla.indexer_topk.TritonSelectRows"},
    "norm_rope": {"triton": "mla.inputs.TritonNormRope"},
    "index_rope": {"triton": "mla.inputs.TritonIndexRope"},
    "grouped_linear": {"triton": "gemm.grouped.TritonGroupedLinear"},
    "compress": {"triton": "mla.inputs.TritonCompress"},
    "hyper_connect": {"triton": "hyper_connection.TritonHyperConnect"},
    "scored_route": {"triton": "moe.topk_grouped.TritonScoredRoute"},
}
# These run only when they are asked for.
_ON_REQUEST = {
    "linear": {"flashinfer_trtllm": "gemm.flashinfer.TrtllmLinear"},
    "decode_attention": {"trtllm_mha": "attention.trtllm.TrtllmDecodeAttention"},
    "prefill_attention": {"trtllm_mha": "attention.trtllm.TrtllmPrefillAttention"},
    "experts": {
        "flashinfer_trtllm": "gemm.flashinfer.TrtllmExperts",
        "flashinfer_cutlass": "gemm.flashinfer.CutlassExperts",
    },
}
_CPU_KERNELS = {
    "linear": {"c": "cpu.decode.CpuLinear"},
    "experts": {"c": "cpu.decode.CpuExperts"},
    "add_norm": {"c": "cpu.decode.CpuAddNorm"},
    "rope_store": {"c": "cpu.decode.CpuRopeStore"},
    "decode_attention": {"c": "cpu.decode.CpuDecodeAttention"},
    "sample": {"c": "cpu.decode.CpuSample"},
}
_CPU_TRIAL_SIZES = [1, 14]  # With more tokens these kernels repeat the same tiles, or call the reference.
_ALL_KERNELS = {
    op: kernels | _ON_REQUEST.get(op, {}) | _CPU_KERNELS.get(op, {}) for op, kernels in FAST_KERNELS.items()
}
_SEVERAL = "several kernels"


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
    module, _, kind = place.rpartition(".")
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    kernels = importlib.import_module(f"trunkline.worker.kernels.fast.{module}")
    return cast(OpT, getattr(kernels, kind)(**fields))


class KernelTable:
    def __init__(self, requested: Mapping[str, object], guard: CrashGuard) -> None:
        for op, name in requested.items():
            if op not in FAST_KERNELS:
                raise StartupError(f"--kernels: there is no op {op!r}; the ops are {', '.join(FAST_KERNELS)}")
            if name not in (known := [*_ALL_KERNELS[op], REFERENCE]):
                raise StartupError(f"--kernels: {op} has no kernel {name!r}; it has {', '.join(known)}")
        check_triton_cache()
        self._requested = {op: str(name) for op, name in requested.items()}
        self._guard = guard
        self._most_tokens: dict[Op, int] = {}
        self._chosen: dict[Op, tuple[str, Op]] = {}
        self._outcomes: dict[tuple[Op, str], Op | str] = {}
        self._failed: set[tuple[str, str]] = set()  # Names of an op and a kernel.
        self._dropped: set[tuple[str, str]] = set()

    def choose(self, op: OpT, most_tokens: int) -> OpT:
        """The kernel for `op`. Before `settle` it is the reference, and the call only notes what will be needed."""
        most_tokens = min(most_tokens, op.largest_trial or most_tokens)
        self._most_tokens[op] = max(most_tokens, self._most_tokens.get(op, 0))
        return cast(OpT, self._chosen[op][1]) if op in self._chosen else op

    def settle(self, all_ranks_agree: Callable[[bool], bool] | None = None) -> None:
        """`all_ranks_agree` asks the other ranks, if there are any."""
        ops = list(self._most_tokens)
        # After a crash they are checked singly, to find the culprit.
        if not self._guard.crashed and any(runs_fast_kernels(op.device) for op in ops):
            self._check_side_by_side(ops)
        self._chosen = {op: self._pick(op) for op in ops}
        self._guard.announce(None)
        if all_ranks_agree:
            self._drop_what_failed_anywhere(all_ranks_agree)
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

    def _drop_what_failed_anywhere(self, all_ranks_agree: Callable[[bool], bool]) -> None:
        """Each rank routes and samples for itself, so all must round alike."""
        for op_name, names in FAST_KERNELS.items():
            for name in names | _CPU_KERNELS.get(op_name, {}):
                if not all_ranks_agree((op_name, name) not in self._failed):
                    log.warning("Passing over the %s kernel for %s on every rank", name, op_name)
                    self._dropped.add((op_name, name))
                    losers = [op for op, (used, _) in self._chosen.items() if (op.name, used) == (op_name, name)]
                    self._chosen |= {op: self._pick(op) for op in losers}
                    self._guard.announce(None)

    def _check_side_by_side(self, ops: list[Op]) -> None:
        """Most of a check's time goes to compilers. An error may be a neighbour's doing, so `_pick` tries again."""
        self._guard.announce(_SEVERAL)
        # Imported first, because threads that enter Triton by different modules find it half made.
        favourites = [(op, *favourite) for op in ops if (favourite := self._favourite(op))]
        with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(ops[0].device,)) as pool:
            list(pool.map(lambda favourite: self._check(*favourite), favourites))

    def _favourite(self, op: Op) -> tuple[str, str] | None:
        for name, place in self._candidates(op).items():
            with contextlib.suppress(Exception):  # `_pick` meets it again, and reports it.
                if name not in _CPU_KERNELS.get(op.name, {}) and not kernel_at(op, place).refusal():
                    return name, place
        return None

    def _candidates(self, op: Op) -> dict[str, str]:
        if requested := self._requested.get(op.name):
            return {} if requested == REFERENCE else {requested: _ALL_KERNELS[op.name][requested]}
        offered = FAST_KERNELS[op.name] if runs_fast_kernels(op.device) else _CPU_KERNELS.get(op.name, {})
        return {name: place for name, place in offered.items() if (op.name, name) not in self._dropped}

    def _pick(self, op: Op) -> tuple[str, Op]:
        for name in self._candidates(op):
            outcome = self._try(op, name)
            if isinstance(outcome, Op):
                return name, outcome
            if self._requested.get(op.name):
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
        if (op, name) in self._outcomes:
            return self._outcomes[op, name]
        is_for_cpu = not runs_fast_kernels(op.device)
        on_any_gpu = dataclasses.replace(op, device=torch.device(op.device.type))
        label = f"{name} for {on_any_gpu!r} up to {self._most_tokens[op]} tokens"
        if label in self._guard.crashed:
            return "it crashed when it was checked"
        if self._guard.crashed:
            self._guard.announce(label)
        try:
            kernel, verdicts = kernel_at(op, place), KernelCache(op.device)
            if refusal := kernel.refusal():
                return _Refusal(refusal)
            # A kernel that has passed still runs once: its compiler or its build may be gone.
            sizes = _CPU_TRIAL_SIZES if is_for_cpu else trial_sizes(self._most_tokens[op])
            if not (fault := self._fault(kernel, op, [1] if verdicts.has_passed(label) else sizes)):
                verdicts.record_pass(label)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not is_for_cpu:
                torch.cuda.synchronize(op.device)  # Raises if the fault has broken the CUDA context.
            log.debug("%s failed", label, exc_info=True)
            return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return self._outcomes.setdefault((op, name), fault or kernel)

    def _fault(self, kernel: Op, op: Op, sizes: list[int]) -> str | None:
        return disagreement(kernel, op, sizes)
