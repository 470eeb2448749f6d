"""Pauses, flushes and weight updates on rank 0: when steps may run, and what becomes of the sequences and the cache."""

from collections import deque
from collections.abc import Callable

from trunkline.worker.engine.executor import BeginControlOp, Executor, PollControlOp
from trunkline.worker.engine.messages import ControlCall, ControlReply, Flush, Pause, SetVersion
from trunkline.worker.execution import control_ops
from trunkline.worker.execution.control_ops import ControlResult, RankOp, worst_of
from trunkline.worker.scheduling.scheduler import Scheduler


class PauseController:
    def __init__(
        self,
        executor: Executor,
        schedulers: list[Scheduler],
        drain: Callable[[], None],
        emit: Callable[[ControlReply], None],
    ) -> None:
        """`drain` retires the steps in flight, and reports their output."""
        self._is_paused = False
        self._executor, self._schedulers, self._drain, self._emit = executor, schedulers, drain, emit
        # No step runs during these ops. That includes those that use NCCL: two communicators at once can deadlock.
        self._exclusive: tuple[type, ...] = (control_ops.Commit, control_ops.SetReleased, control_ops.CheckWeights)
        if executor.rank.model.settings.device == "cuda":
            self._exclusive += (control_ops.StageBroadcast, control_ops.JoinGroup, control_ops.LeaveGroup)
            # Mapping a trainer's GPU memory, and closing it, synchronise the device.
            self._exclusive += (control_ops.StageShared,)
        self._ops: deque[tuple[int | None, RankOp]] = deque()  # With their call ids, if any. The first is running.
        self.loras: set[str] = set()  # The ids of the adapters that every rank holds.

    @property
    def is_busy(self) -> bool:
        return bool(self._ops)

    @property
    def forbids_steps(self) -> bool:
        return self._is_paused or (bool(self._ops) and isinstance(self._ops[0][1], self._exclusive))

    def handle(self, call: ControlCall) -> None:
        match call.op:
            case Pause(is_paused, retracts):
                self._is_paused = is_paused
                self._drain()
                if retracts:
                    self._retract()
                self._reply(ControlReply(call.id, ControlResult()))
            case Flush():
                self._drain()
                self._reply(ControlReply(call.id, ControlResult("" if self._flush() else "The cache is in use")))
            case SetVersion(weights):
                self._reply(ControlReply(call.id, ControlResult(), weights))
            case op:
                self._ops.append((call.id, op))
                if len(self._ops) == 1:
                    self._begin()

    def poll(self) -> bool:
        """Replies and returns True if every rank has finished the running op."""
        if not self._executor.rank.control_op.done():
            return False
        results = self._executor.call(PollControlOp())
        if None in results:
            return False
        call_id, op = self._ops.popleft()
        reply = ControlReply(call_id or 0, worst_of(filter(None, results)))
        if isinstance(op, control_ops.Commit) and not reply.result.error:
            reply.weights = op.weights
            if not op.keeps_running_kv:
                self._retract()
            for scheduler in self._schedulers:
                scheduler.reset_prefix_cache(op.weights.id)
        elif isinstance(op, control_ops.LoadLora) and reply.result.error:
            self._ops.appendleft((None, control_ops.UnloadLora(op.id)))  # Other ranks may have accepted their shards.
        elif isinstance(op, control_ops.LoadLora):
            self.loras.add(op.id)
        if call_id is not None:
            self._reply(reply)
        if self._ops:
            self._begin()
        return True

    def _flush(self) -> bool:
        """During a pause, waiting sequences do not prevent a flush: they have no pages."""
        if any(each.stats().running if self._is_paused else not each.idle for each in self._schedulers):
            return False
        for scheduler in self._schedulers:
            scheduler.reset_prefix_cache(scheduler.weights_id)
        return True

    def _begin(self) -> None:
        _, op = self._ops[0]
        if isinstance(op, self._exclusive):
            self._drain()
        if isinstance(op, control_ops.SetReleased) and "kv_cache" in op.tags:
            self._retract()
            for scheduler in self._schedulers:
                scheduler.reset_prefix_cache(scheduler.weights_id)
        if isinstance(op, control_ops.UnloadLora):
            self._forget_lora(op.id)
        self._executor.call(BeginControlOp(op))

    def _forget_lora(self, lora_id: str) -> None:
        self.loras.discard(lora_id)
        for scheduler in self._schedulers:
            for sequence in scheduler.sequences():
                if sequence.request.lora_id == lora_id:
                    scheduler.abort(sequence.id, "Its LoRA adapter was unloaded", 404)

    def _retract(self) -> None:
        for scheduler in self._schedulers:
            scheduler.retract()

    def _reply(self, reply: ControlReply) -> None:
        self._drain()
        self._emit(reply)
