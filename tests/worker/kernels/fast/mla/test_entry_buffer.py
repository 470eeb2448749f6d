import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.entry_buffer import MISSED, SELECTED, FetchEntries, empty_buffer
from trunkline.worker.kernels.ops.mla import FIRST_BUFFERED, random_cache, random_choice

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
REFERENCE = FetchEntries(dtype=torch.float32, device=DEVICE, dim=16, entry_type=torch.float32, top_k=6, drafts=2)


@pytest.fixture(params=["torch", "triton"])
def fetch(request):
    return REFERENCE if request.param == "torch" else fast_kernel(REFERENCE, "triton")


def cache(random, size):
    kv = random_cache(random, 40, 16, torch.float32)
    return kv._replace(buffer=empty_buffer(size, kv.pages))


@pytest.mark.parametrize("size", [1, 7, 30])
def test_a_buffer_of_any_size_gives_the_hosts_values_while_drafts_are_overwritten(fetch, size):
    kv = cache(random := RandomInputs(DEVICE, size), size)
    slots = torch.tensor([0, 0, 0, 3], dtype=torch.int32, device=DEVICE)
    for step in range(12):
        positions = slots.new_tensor([step, step + 1, step + 2, 30])
        kv.write(slots[:3], positions[:3], random.normal(3, 16))
        chosen = random_choice(random, positions[:, None] + 1, 6)
        fetched = fetch(chosen, slots, positions, kv)
        assert torch.equal(kv.read_chosen(slots[:, None], fetched), kv.read_chosen(slots[:, None], chosen))
        assert (fetched <= FIRST_BUFFERED).any()


def test_only_new_entries_are_missed(fetch):
    kv, slots = cache(RandomInputs(DEVICE, 0), 30), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    for chosen in [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 20, 21], [5, 6, 20, 21, -1, -1]:
        fetch(slots.new_tensor([chosen]), slots, slots + 30, kv)
    assert kv.buffer.counters[[SELECTED, MISSED]].tolist() == [16, 8]
