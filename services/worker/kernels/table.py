"""Chooses each op's kernel. A fast one is used only after it has agreed with the reference at the model's shapes."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.worker.jit.cache import KernelCache, configure_triton
from trunkline.worker.kernels.check import disagreement, sizes_to_check
from trunkline.worker.kernels.ops.base import Op, OpT
from trunkline.worker.kernels.registry import CPU, GPU, KERNELS, ON_REQUEST, OPS, kernel_paths, load_kernel

log = logging.getLogger(__name__)

REFERENCE = "torch"
_CPU_TRIAL_SIZES = [1, 14]  # With more tokens the CPU's kernels repeat the same tiles, or call the reference.


class _Unsupported(str):
    """Why a kernel does not take a shape or a device. Unlike a failed check, this gets no warning."""


@dataclasses.dataclass(frozen=True)
class CrashGuard:
    """A kernel can kill its process. The supervisor then starts another, and tells it what was being checked."""

    crashed: tuple[str, ...] = ()
    announce: Callable[[str | None], None] = lambda _: None


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


class KernelTable:
    def __init__(self, requested: Mapping[str, object], guard: CrashGuard) -> None:
        for op, name in requested.items():
            if op not in OPS:
                raise StartupError(f"--kernels: there is no op {op!r}; the ops are {', '.join(OPS)}")
            if name not in (known := [*kernel_paths(op), REFERENCE]):
                raise StartupError(f"--kernels: {op} has no kernel {name!r}; it has {', '.join(known)}")
        configure_triton()
        self._requested = {op: str(name) for op, name in requested.items()}
        self._guard = guard
        self._max_tokens: dict[Op, int] = {}
        self._chosen: dict[Op, tuple[str, Op]] = {}
        self._outcomes: dict[tuple[Op, str], Op | str] = {}
        self._failed: set[tuple[str, str]] = set()  # Names of an op and a kernel that failed on this rank.
        self._dropped: set[tuple[str, str]] = set()  # The same, on any rank.

    def choose(self, op: OpT, max_tokens: int) -> OpT:
        """The kernel for `op`. Before `select` it is the reference, and the call only records the shapes needed."""
        max_tokens = min(max_tokens, op.largest_trial or max_tokens)
        self._max_tokens[op] = max(max_tokens, self._max_tokens.get(op, 0))
        return cast(OpT, self._chosen[op][1]) if op in self._chosen else op

    def select(self, all_ranks_agree: Callable[[bool], bool] | None = None) -> None:
        """Checks the candidates for each recorded op, and keeps the first that passes."""
        ops = list(self._max_tokens)
        # After a crash they are checked one at a time, to find which one crashes.
        with logs.progress("Compiling and checking kernels"):
            if not self._guard.crashed and any(is_gpu(op.device) for op in ops):
                self._check_in_parallel(ops)
            self._chosen = {op: self._pick(op) for op in ops}
        self._guard.announce(None)
        if all_ranks_agree:
            self._drop_failures_of_any_rank(all_ranks_agree)
        log.info("Kernels: %s", ", ".join(f"{op}={name}" for op, name in self.choices.items()))

    def chosen(self, kind: type[OpT]) -> list[OpT]:
        """The kernels for that op, one for each shape."""
        return [kernel for _, kernel in self._chosen.values() if isinstance(kernel, kind)]

    @property
    def choices(self) -> dict[str, str]:
        names: dict[str, set[str]] = {}
        for op, (name, _) in self._chosen.items():
            names.setdefault(op.name, set()).add(name)
        return {op: "+".join(sorted(used)) for op, used in names.items()}

    @property
    def graph_safe(self) -> bool:
        """Prefill attention is exempt, since it always runs between CUDA graphs."""
        return all(kernel.graph_safe or kernel.name == "prefill_attention" for _, kernel in self._chosen.values())

    def _drop_failures_of_any_rank(self, all_ranks_agree: Callable[[bool], bool]) -> None:
        """Each rank routes and samples for itself, so all must run the same kernels to get the same bits."""
        for op_name, name, _, uses in KERNELS:
            if uses & (GPU | CPU) and not all_ranks_agree((op_name, name) not in self._failed):
                log.warning("Skipping the %s kernel for %s on every rank", name, op_name)
                self._dropped.add((op_name, name))
                affected = [op for op, (used, _) in self._chosen.items() if (op.name, used) == (op_name, name)]
                self._chosen |= {op: self._pick(op) for op in affected}
                self._guard.announce(None)

    def _check_in_parallel(self, ops: list[Op]) -> None:
        """A check is mostly compilation. An exception may be caused by another thread, so `_pick` tries again."""
        self._guard.announce("several kernels")
        # This imports the kernels first: threads that import Triton at once find it partly initialised.
        preferred = [(op, *kernel) for op in ops if (kernel := self._first_supported(op))]
        with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(ops[0].device,)) as pool:
            list(pool.map(lambda arguments: self._check(*arguments), preferred))

    def _first_supported(self, op: Op) -> tuple[str, str] | None:
        for name, path in self._candidates(op).items():
            with contextlib.suppress(Exception):  # `_pick` gets the same exception, and reports it.
                if not load_kernel(op, path).unsupported_reason():
                    return name, path
        return None

    def _candidates(self, op: Op) -> dict[str, str]:
        if not (requested := self._requested.get(op.name)):
            offered = kernel_paths(op.name, GPU if is_gpu(op.device) else CPU)
            return {name: path for name, path in offered.items() if (op.name, name) not in self._dropped}
        if requested == REFERENCE:
            return {}
        if path := kernel_paths(op.name, GPU | ON_REQUEST if is_gpu(op.device) else CPU).get(requested):
            return {requested: path}
        need = "it runs only on a CPU" if is_gpu(op.device) else "it needs a GPU"
        raise StartupError(f"The {requested} kernel for {op.name} was asked for, but {need}")

    def _pick(self, op: Op) -> tuple[str, Op]:
        name, outcome = REFERENCE, ""
        for name, path in self._candidates(op).items():
            if isinstance(checked := self._check(op, name, path), Op):
                return name, checked
            outcome = checked
            if not isinstance(outcome, _Unsupported):
                self._failed.add((op.name, name))
            if op.name not in self._requested:
                level = logging.INFO if isinstance(outcome, _Unsupported) else logging.WARNING
                log.log(level, "Skipping the %s kernel for %s: %s", name, op.name, outcome)
        if error := self._no_fallback_error(op, name, outcome):
            raise StartupError(error)
        return REFERENCE, op

    def _no_fallback_error(self, op: Op, name: str, reason: str) -> str | None:
        """Why the reference may not run, after `name`, the last candidate, was rejected for that reason."""
        was_requested = reason and op.name in self._requested
        return f"The {name} kernel for {op.name} was asked for, but {reason}" if was_requested else None

    def _check(self, op: Op, name: str, path: str) -> Op | str:
        """The kernel, or why it cannot be used."""
        if (op, name) in self._outcomes:
            return self._outcomes[op, name]
        on_any_gpu = dataclasses.replace(op, device=torch.device(op.device.type))
        label = f"{name} for {on_any_gpu!r} up to {self._max_tokens[op]} tokens"
        if label in self._guard.crashed:
            return "it crashed when it was checked"
        if self._guard.crashed:
            self._guard.announce(label)
        try:
            kernel, cache = load_kernel(op, path), KernelCache(op.device)
            if reason := kernel.unsupported_reason():
                return _Unsupported(reason)
            # A kernel that has passed before still runs once: its compiler or its build may be gone.
            sizes = sizes_to_check(kernel, self._max_tokens[op]) if is_gpu(op.device) else _CPU_TRIAL_SIZES
            if not (fault := self._fault(kernel, op, [1] if cache.has_passed(label) else sizes)):
                cache.record_pass(label)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if is_gpu(op.device):
                torch.cuda.synchronize(op.device)  # Raises if the fault has broken the CUDA context.
            log.debug("%s failed", label, exc_info=True)
            return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return self._outcomes.setdefault((op, name), fault or kernel)

    def _fault(self, kernel: Op, op: Op, sizes: list[int]) -> str | None:
        return disagreement(kernel, op, sizes)
