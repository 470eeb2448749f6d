import pytest

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.memory import DeviceMemory, cache_budget, require_room_for_weights

GIB = 2**30


@pytest.mark.parametrize(
    ("flags", "gib"),
    [
        ({}, 55),
        ({"mem_fraction_static": 0.5}, 10),
        ({"gpu_memory_utilization": 0.5}, 6),
        ({"gpu_memory_utilization": 1}, 55),
        ({"gpu_memory_utilization": 0.5, "kv_cache_memory_bytes": 20 * GIB}, 20),
    ],
)
def test_the_cache_gets_what_the_flags_leave(flags, gib):
    """40 GiB of weights on a GPU of 100, where a step and its graphs take 4 and something else 1."""
    assert cache_budget(DeviceMemory(59 * GIB, 100 * GIB, True), 40 * GIB, GIB, Settings(**flags)) == gib * GIB


def test_weights_beyond_the_share_are_refused_with_its_flag():
    with pytest.raises(StartupError, match=r"allowed by --gpu-memory-utilization 0\.3"):
        require_room_for_weights(
            DeviceMemory(99 * GIB, 100 * GIB, True), 40 * GIB, Settings(gpu_memory_utilization=0.3)
        )
