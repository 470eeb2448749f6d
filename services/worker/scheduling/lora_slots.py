"""Which LoRA adapters have the GPU's slots. The attention groups share them, since one step has all their tokens.

A sequence whose adapter has no slot leaves the queue, so that it holds up nobody. For each adapter that waits, one slot
is closed to new sequences, and goes to the adapter that has waited longest once its own sequences have ended. So no
adapter starves, and no sequence is preempted for one.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from trunkline.worker.scheduling.sequence import Sequence

NO_SLOT = -1


@dataclass(eq=False)
class _Slot:
    number: int
    lora_id: str = ""
    users: set[Sequence] = field(default_factory=set)  # They run, or have been promised that they may.
    is_closed: bool = False
    last_used: int = -1


@dataclass
class _Waiters:
    wakers: dict[Sequence, Callable[[Sequence], None]] = field(default_factory=dict)
    priority: float = -math.inf  # The highest that any of them has had.


class LoraSlots:
    def __init__(self, count: int, max_running: int) -> None:
        self._slots = [_Slot(number) for number in range(count)]
        self._max_running = max_running
        self._by_id: dict[str, _Slot] = {}
        self._waiting: dict[str, _Waiters] = {}  # By adapter, in order of arrival.
        self._clock = itertools.count()

    def may_run(self, sequence: Sequence) -> bool:
        if not (lora_id := sequence.request.lora_id):
            return True
        if slot := self._by_id.get(lora_id):
            return not slot.is_closed or sequence in slot.users
        return self._idle_slot() is not None

    def take(self, sequence: Sequence) -> int:
        """The slot of a sequence that `may_run`. It is held until `release`."""
        if not (lora_id := sequence.request.lora_id):
            return NO_SLOT
        slot = self._by_id.get(lora_id) or self._assign(lora_id)
        slot.users.add(sequence)
        return slot.number

    def wait(self, sequence: Sequence, wake: Callable[[Sequence], None]) -> None:
        waiters = self._waiting.setdefault(sequence.request.lora_id, _Waiters())
        waiters.wakers[sequence], waiters.priority = wake, max(waiters.priority, sequence.priority)
        if len(waiters.wakers) == 1:
            self._hand_over()

    def release(self, sequence: Sequence) -> None:
        """The sequence no longer runs or waits. Steps in flight are safe, since a slot is refilled in step order."""
        if not (lora_id := sequence.request.lora_id):
            return
        if slot := self._by_id.get(lora_id):
            slot.users.discard(sequence)
            slot.last_used = next(self._clock)
        if (waiters := self._waiting.get(lora_id)) and waiters.wakers.pop(sequence, None) and not waiters.wakers:
            del self._waiting[lora_id]
        self._hand_over()

    def _idle_slot(self) -> _Slot | None:
        return min((slot for slot in self._slots if not slot.users), key=lambda slot: slot.last_used, default=None)

    def _assign(self, lora_id: str) -> _Slot:
        slot = self._idle_slot()
        assert slot
        self._by_id.pop(slot.lora_id, None)
        self._by_id[lora_id], slot.lora_id = slot, lora_id
        return slot

    def _without_slot(self) -> list[str]:
        return [lora_id for lora_id in self._waiting if lora_id not in self._by_id]

    def _hand_over(self) -> None:
        while (wanting := self._without_slot()) and self._idle_slot():
            self._open(self._assign(max(wanting, key=lambda lora_id: self._waiting[lora_id].priority)))
        # A closed slot stays closed, or else it might never empty.
        by_preference = sorted(self._slots, key=lambda slot: (not slot.is_closed, len(slot.users)))
        for slot in by_preference[: len(wanting)]:
            slot.is_closed = True
        for slot in by_preference[len(wanting) :]:
            self._open(slot)

    def _open(self, slot: _Slot) -> None:
        """One batch of those that waited may run even if the slot is closed again before they are admitted."""
        slot.is_closed = False
        if waiters := self._waiting.pop(slot.lora_id, None):
            slot.users.update(sorted(waiters.wakers, key=lambda sequence: -sequence.priority)[: self._max_running])
            for sequence, wake in waiters.wakers.items():
                wake(sequence)
