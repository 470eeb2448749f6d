"""What a router knows of one model's adapters: the adapter behind each name, and those that are still in use."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from trunkline.common.rpc.lora_pb2 import RouterLoras
from trunkline.router.fleet.members import Member
from trunkline.router.requests.types import Lora

T = TypeVar("T")


class LoraTable(msgspec.Struct, frozen=True):
    """What the routes have changed. It overrides --lora-paths, so that a worker's restart undoes nothing."""

    serial: int = 0
    adapters: dict[str, Lora | None] = {}  # By name. None hides an adapter in --lora-paths.


class LoraCatalog:
    def __init__(self) -> None:
        self.is_enabled = False
        self.table = LoraTable()
        self.named: dict[str, Lora] = {}
        self.ids: set[str] = set()  # Of `named`.
        self.initial_names: set[str] = set()  # Those in any worker's --lora-paths, past or present.
        self.limit = 0  # The lowest --max-loaded-loras, or 0.
        self.in_use: Counter[Lora] = Counter()  # By this router's requests.
        self.staged: Counter[str] = Counter()  # Ids that workers have loaded, and that are about to get a name.
        self.samples: Counter[str] = Counter()  # This and the next are running totals, by name.
        self.output_tokens: Counter[str] = Counter()
        self._initial: dict[str, Lora] = {}
        self._sources: list[Member] = []

    def refresh(self, workers: list[Member], table: LoraTable) -> None:
        """While there is no worker, the last ones' flags hold. Where flags disagree, the newest worker's do."""
        sources = [worker for worker in workers if worker.lease.worker.HasField("loras")] if workers else self._sources
        if sources == self._sources and table is self.table:
            return
        self._sources, self.table, self.is_enabled = sources, table, bool(sources)
        offers = [each.lease.worker.loras for each in sorted(sources, key=lambda worker: worker.lease.started_at)]
        self.limit = min((each.max_loaded for each in offers if each.max_loaded), default=0)
        self._initial = {name: Lora(name, own.id, own.path) for each in offers for name, own in each.initial.items()}
        self.initial_names |= self._initial.keys()
        self.named = self.named_under(table) if sources else {}
        self.ids = {lora.id for lora in self.named.values()}
        for name in self.samples.keys() - self.named.keys():  # RL can load any number of names in time.
            del self.samples[name], self.output_tokens[name]

    def named_under(self, table: LoraTable) -> dict[str, Lora]:
        return {name: lora for name, lora in (self._initial | table.adapters).items() if lora}

    def knows(self, name: str) -> bool:
        """Whether this is an adapter's name, even if no worker has --enable-lora any longer."""
        return name in self.initial_names or name in self.table.adapters

    def is_lacking(self, worker: Member) -> bool:
        return worker.lease.worker.HasField("loras") and not self.ids <= worker.lora_ids

    def count_sample(self, lora: Lora, output_tokens: int) -> None:
        if lora.name in self.named:
            self.samples[lora.name] += 1
            self.output_tokens[lora.name] += output_tokens

    def unnamed_ids(self) -> set[str]:
        return {*self.staged, *(lora.id for lora in self.in_use)} - self.ids

    def state(self) -> RouterLoras:
        return RouterLoras(
            serial=self.table.serial,
            unnamed_ids=self.unnamed_ids(),
            samples=self.samples,
            output_tokens=self.output_tokens,
        )


@contextlib.contextmanager
def counted(counts: Counter[T], keys: Iterable[T]) -> Iterator[None]:
    """Counts each key once for the length of the block. A key whose count falls to 0 is removed."""
    counts.update(distinct := set(keys))
    try:
        yield
    finally:
        for key in distinct:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
