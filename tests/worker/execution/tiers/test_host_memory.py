from types import SimpleNamespace

import pytest

from trunkline.cli.preflight import check_worker_settings
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.tiers import host_memory
from trunkline.worker.execution.tiers.host_memory import has_room, host_tier_bytes

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the files of a machine with 8 GPUs and 1,600 GB, of which this process can open `gpus`."""
    monkeypatch.setattr(
        host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=1600 * GB, available=500 * GB)
    )

    def make(gpus, files):
        for number, kind in enumerate(["0x030200"] * 8 + ["0x068000"] * 4):  # The others are NVSwitches.
            files |= {f"sys/bus/pci/devices/{number}/vendor": "0x10de\n", f"sys/bus/pci/devices/{number}/class": kind}
        for name, text in (files | {f"dev/nvidia{name}": "" for name in [*range(gpus), "ctl"]}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return tmp_path

    return make


def cgroup(folder, limit, usage, names=("max", "current"), cache="inactive_file"):
    values = {names[0]: limit, names[1]: usage, "stat": f"anon 1\n{cache} {10 * GB}\n"}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("gpus", "files", "tier", "room"),
    [
        (8, {}, 100, 180),
        (1, {"proc/self/cgroup": "0::/\n"} | cgroup("", "max", 0), 100, 180),
        (2, {"proc/self/cgroup": "0::/\n"} | cgroup("", 100 * GB, 50 * GB), 25, 40),
        (1, {"proc/self/cgroup": "0::/job/step\n"} | cgroup("job", 60 * GB, 0) | cgroup("job/step", "max", 0), 30, 58),
        (
            1,
            {"proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/x\n"}
            | cgroup("memory", 50 * GB, 30 * GB, ("limit_in_bytes", "usage_in_bytes"), "total_inactive_file"),
            25,
            20,
        ),
    ],
    ids=["bare", "no limit", "container", "nested", "v1"],
)
def test_the_default_is_half_of_a_gpus_share_and_growth_leaves_a_fifth(machine, gpus, files, tier, room):
    root = machine(gpus, files)
    assert host_tier_bytes(Settings(device="cuda"), GB, root) == tier * GB
    assert has_room(room * GB, root) and not has_room((room + 1) * GB, root)


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({"device": "cpu"}, 0),
        ({"device": "cpu", "enable_hierarchical_cache": True}, 20),
        ({"hicache_ratio": 3}, 30),
        ({"hicache_ratio": 3, "hicache_size": 7}, 7),
        ({"enable_memory_saver": True}, 0),
        ({"enable_memory_saver": True, "enable_hierarchical_cache": True}, 100),
        ({"disable_hierarchical_cache": True}, 0),
        ({"disable_radix_cache": True}, 0),
    ],
)
def test_flags(machine, flags, size):
    assert host_tier_bytes(Settings(**{"device": "cuda"} | flags), 10 * GB, machine(8, {})) == size * GB


@pytest.mark.parametrize(
    "flags", [{"hicache_storage_backend": "file"}, {"hicache_size": 1, "disable_radix_cache": True}]
)
def test_flags_that_do_not_go_together(flags):
    with pytest.raises(StartupError, match="--hicache"):
        check_worker_settings(Settings(**flags))
