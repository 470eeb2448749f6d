"""Functions for `ranks.on_ranks` that try the start-up of the collectives."""

import dataclasses
import time
from unittest import mock

import torch

from tests.support import stepping
from trunkline.common.settings import Settings
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.parallel import autotune
from trunkline.worker.parallel.group import CommGroup
from trunkline.worker.parallel.reducers import Reducer

CPU = torch.device("cpu")


def group_timeouts(seat, folder, seconds):
    communicator = stepping.start(folder, seat=seat, tp_size=2, dist_timeout=seconds)._communicator
    return communicator._attention.handle._get_backend(CPU).options._timeout.total_seconds()


@dataclasses.dataclass
class Slow(Reducer):
    def __call__(self, *arguments):
        time.sleep(0.002)
        super().__call__(*arguments)


@dataclasses.dataclass
class Faulty(Reducer):
    """Rank 1 raises at this call, after it has taken part in the sum."""

    failing_call: int = 0
    calls: int = 0

    def __call__(self, *arguments):
        super().__call__(*arguments)
        self.calls += 1
        if self.calls == self.failing_call and self.group.rank == 1:
            raise RuntimeError("no such instruction")


def choices_among_faulty_reducers(seat):
    """The reducers that pass the check, and those that then win a size. The faulty ones would be the fastest."""
    parts = CommGroup(seat, [range(2)], CPU, 60), AddNorm(dtype=torch.float32, device=CPU, dim=8, eps=1e-6)
    library = Slow(*parts, torch.zeros(8, 8))
    # The check calls a reducer once for each of the two sizes. Timing the first size takes 9 calls more.
    faulty = {name: Faulty(*parts, torch.zeros(8, 8), call) for name, call in (("early", 1), ("late", 20))}
    with mock.patch.object(autotune, "_available", lambda *_: {"gloo": library, **faulty}):
        checked = autotune.candidates(library, Settings(model_path="unused"))
    return [*checked], [*autotune.choose(checked, None).values()]
