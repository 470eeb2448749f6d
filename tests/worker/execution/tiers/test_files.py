import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.tiers import files as module
from trunkline.worker.execution.tiers.files import PageFiles
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.page_moves import FilePage

CONTENT = [memoryview(bytes(range(200))), memoryview(b"rest")]


def page(number, used_at=1):
    return FilePage(0, bytes([number]) * 16, used_at * 10**9)


def read(files, number, weights_id=""):
    buffers = [memoryview(bytearray(len(part))) for part in CONTENT]
    return buffers if files.read(weights_id, page(number), buffers) else None


def stored(folder):
    return sorted(folder.glob("*/*/*/*"))


def test_a_page_is_private_and_found_only_under_its_identity_and_weights(tmp_path):
    files = PageFiles(tmp_path, "model", 1 << 20)
    assert files.write("", page(1), CONTENT) and read(PageFiles(tmp_path, "model", 1 << 20), 1) == CONTENT
    assert read(PageFiles(tmp_path, "other", 1 << 20), 1) is read(files, 1, "new") is read(files, 2) is None
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    assert stored(tmp_path)[0].read_bytes().startswith(b"TLKV\x01")
    files.clear("")
    assert not stored(tmp_path) and files.write("", page(1), CONTENT)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:-1],
        lambda own, other: b"",
        lambda own, other: own[:100] + b"\xff" + own[101:],
        lambda own, other: own[:4] + b"\x02" + own[5:],
        lambda own, other: other,
    ],
    ids=["cut", "empty", "flipped", "another version", "another page"],
)
def test_a_damaged_file_is_a_miss_and_is_deleted(tmp_path, damage):
    files = PageFiles(tmp_path, "model", 1 << 20)
    assert files.write("", page(1), CONTENT) and files.write("", page(2), CONTENT)
    first, second = stored(tmp_path)
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert read(files, 1) is None and stored(tmp_path) == [second]


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = PageFiles(tmp_path, "model", 1 << 20)
    monkeypatch.setattr(module.os, "replace", fail)
    assert not files.write("", page(1), CONTENT) and not stored(tmp_path)


def test_writers_share_the_limit_and_the_least_recently_used_go_first(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    writers = [PageFiles(tmp_path, name, 20 * 4096) for name in "ab"]
    writers[0].write("", page(0, used_at=1), CONTENT)
    writers[0].touch("", page(0, used_at=1000))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda files: [files.write("", page(n, n), CONTENT) for n in range(1, 100)], writers))
    assert 15 <= len(stored(tmp_path)) <= 21  # A trim does not see the file that the other writer is about to make.
    assert read(writers[0], 0) and not read(writers[0], 1) and (tmp_path / "notes.txt").exists()


def test_a_folder_that_cannot_be_used_is_named_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--hicache-storage-dir cannot be used"):
        PageFiles(tmp_path / "file", "model", 1 << 20)
    (files := PageFiles(tmp_path, "model", 1 << 20)).write("", page(1), CONTENT)
    monkeypatch.setattr(module.os, "geteuid", lambda: os.getuid() + 1)
    assert read(files, 1) is None
    with pytest.raises(StartupError, match="belongs to another user"):
        PageFiles(tmp_path, "model", 1 << 20)


def test_other_weights_cache_types_and_layouts_share_nothing(tmp_path):
    first, second = (str(write_checkpoint(tmp_path / str(seed), "qwen3", seed=seed)) for seed in (0, 1))

    def files(model=first, tp=1, shard="0", **flags):
        settings = Settings(model_path=model, hicache_storage_dir=str(tmp_path / "disk"), **flags)
        return PageFiles.of(settings, [], ParallelLayout(tp=tp), shard)

    files().write("", page(1), CONTENT)
    others = [files(second), files(tp=2), files(shard="1"), files(kv_cache_dtype="fp8_e4m3"), files(quantization="fp8")]
    assert read(files(max_total_tokens=999), 1) and not any(read(each, 1) for each in others)
