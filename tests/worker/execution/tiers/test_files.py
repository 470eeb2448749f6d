import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import write_checkpoint
from trunkline.common.errors import StartupError
from trunkline.common.fleet import fingerprints
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.execution.tiers import checkpoint_digest
from trunkline.worker.execution.tiers import files as module
from trunkline.worker.execution.tiers.checkpoint_digest import CheckpointDigest
from trunkline.worker.execution.tiers.files import PageFiles
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.page_moves import FilePage

CONTENT = [memoryview(bytes(range(200))), memoryview(b"rest")]


def open_files(folder, identity="model", limit=1 << 20):
    return PageFiles(Settings(hicache_storage_dir=str(folder), hicache_storage_size=limit / 1e9), identity)


def files_of(model, disk, tp=1, shard="0", checkpoint=None, **flags):
    settings = Settings(model_path=str(model), hicache_storage_dir=str(disk), **flags)
    checkpoint = checkpoint or CheckpointDigest(model, list_tensors(model))
    return PageFiles.of(settings, checkpoint, [], ParallelLayout(tp=tp), shard)


def page(number, used_at=1):
    return FilePage(0, bytes([number]) * 16, used_at * 10**9)


def read(files, number, weights_id=""):
    buffers = [memoryview(bytearray(len(part))) for part in CONTENT]
    return buffers if files.read(weights_id, page(number), buffers) else None


def stored(folder):
    return sorted(folder.glob("*/*/*/*"))


def test_a_page_is_private_and_found_only_under_its_identity_and_weights(tmp_path):
    files = open_files(tmp_path)
    assert files.write("", page(1), CONTENT) and read(open_files(tmp_path), 1) == CONTENT
    assert read(open_files(tmp_path, "other"), 1) is read(files, 1, "new") is read(files, 2) is None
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
    files = open_files(tmp_path)
    assert files.write("", page(1), CONTENT) and files.write("", page(2), CONTENT)
    first, second = stored(tmp_path)
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert read(files, 1) is None and stored(tmp_path) == [second]


def test_a_listing_has_one_pools_keys_up_to_a_limit(tmp_path):
    files = open_files(tmp_path)
    assert all(files.write("", each, CONTENT) for each in [*map(page, range(5)), FilePage(1, bytes(range(16)), 1)])
    (stored(tmp_path)[0].parent / "notes.0").touch()
    assert files.sample_keys("", 0, 99) == {page(n).key for n in range(5)} and len(files.sample_keys("", 0, 2)) == 2
    assert not files.sample_keys("new", 0, 99)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = open_files(tmp_path)
    monkeypatch.setattr(module.os, "replace", fail)
    assert not files.write("", page(1), CONTENT) and not stored(tmp_path)


def test_on_a_disk_that_is_smaller_than_the_limit_old_pages_make_room_for_new_ones(tmp_path, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=module._SPARE_BYTES + (capacity - len(stored(tmp_path))) * 4096)

    monkeypatch.setattr(module.shutil, "disk_usage", disk_usage)
    files, capacity = open_files(tmp_path), 20
    assert all(files.write("", page(n, n), CONTENT) for n in range(1, 50))
    assert 15 <= len(stored(tmp_path)) <= 20 and read(files, 49) and not read(files, 1)
    capacity = 0  # Another program has filled the disk.
    assert not files.write("", page(50), CONTENT) and not stored(tmp_path)


def test_writing_goes_on_after_the_folder_is_deleted_or_gets_a_stray_subfolder(tmp_path):
    files = open_files(tmp_path / "disk", limit=10 * 4096)
    shutil.rmtree(tmp_path / "disk")
    assert files.write("", page(1), CONTENT)
    (stray := stored(tmp_path / "disk")[0].parent / ".snapshots").mkdir()
    os.utime(stray, (0, 0))
    assert all(files.write("", page(n, n), CONTENT) for n in range(2, 30))


def test_a_page_is_written_while_another_worker_flushes_its_own(tmp_path, monkeypatch):
    own, other = open_files(tmp_path), open_files(tmp_path, "other")
    assert other.write("", page(1), CONTENT)
    doomed, scandir = stored(tmp_path)[0].parent, os.scandir

    def flush_and_scan(path):
        if str(path) == str(doomed):
            other.clear("")
        return scandir(path)

    (tmp_path / "trunkline-kv" / "usage").unlink()  # So the next write lists every file.
    monkeypatch.setattr(os, "scandir", flush_and_scan)
    assert own.write("", page(2), CONTENT) and read(own, 2) == CONTENT and not doomed.exists()


def test_writers_share_the_limit_and_the_least_recently_used_go_first(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    writers = [open_files(tmp_path, name, 20 * 4096) for name in "ab"]
    writers[0].write("", page(0, used_at=1), CONTENT)
    writers[0].touch("", page(0, used_at=1000))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda files: [files.write("", page(n, n), CONTENT) for n in range(1, 100)], writers))
    assert 15 <= len(stored(tmp_path)) <= 21  # A trim does not see the file that the other writer is about to make.
    assert read(writers[0], 0) and not read(writers[0], 1) and (tmp_path / "notes.txt").exists()


def test_a_folder_that_cannot_be_used_is_named_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--hicache-storage-dir cannot be used"):
        open_files(tmp_path / "file")
    (files := open_files(tmp_path)).write("", page(1), CONTENT)
    monkeypatch.setattr(module.os, "geteuid", lambda: os.getuid() + 1)
    assert read(files, 1) is None
    with pytest.raises(StartupError, match="belongs to another user"):
        open_files(tmp_path)


def test_other_weights_cache_types_and_layouts_share_nothing(tmp_path):
    first, second = (write_checkpoint(tmp_path / str(seed), "qwen3", seed=seed) for seed in (0, 1))
    disk, copy = tmp_path / "disk", shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copy)
    files_of(first, disk).write("", page(1), CONTENT)
    changes = [{"tp": 2}, {"shard": "1"}, {"kv_cache_dtype": "fp8_e4m3"}, {"quantization": "fp8"}]
    changes += [{"load_format": "dummy"}, {"json_model_override_args": '{"rope_theta": 5}'}]
    others = [files_of(second, disk), *(files_of(first, disk, **each) for each in changes)]
    assert read(files_of(copy, disk, max_total_tokens=999), 1) and not any(read(each, 1) for each in others)


def edit_one_weight(model):
    tensor = list_tensors(model)["model.embed_tokens.weight"]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.start)
        file.write(b"edit")


def test_weights_that_differ_only_where_the_fingerprint_takes_no_sample_share_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BYTES_PER_KIND", 0)  # As with a model of real size, most bytes are skipped.
    model, disk = write_checkpoint(tmp_path / "model", "qwen3"), tmp_path / "disk"
    fingerprint = fingerprints.model_fingerprint(settings := Settings(model_path=str(model)))
    files_of(model, disk).write("", page(1), CONTENT)
    with monkeypatch.context() as patch:
        patch.delattr(checkpoint_digest.hashlib, "file_digest")  # A second start reads no weights for it.
        assert read(files_of(model, disk), 1)
    edit_one_weight(model)
    assert fingerprints.model_fingerprint(settings) == fingerprint and not read(files_of(model, disk), 1)


def test_a_checkpoint_that_is_replaced_during_the_start_does_not_get_the_old_ones_pages(tmp_path, caplog):
    model, disk = write_checkpoint(tmp_path / "model", "qwen3"), tmp_path / "disk"
    loaded = CheckpointDigest(model, list_tensors(model))
    edit_one_weight(model)
    assert files_of(model, disk, checkpoint=loaded).write("", page(1), CONTENT)
    assert "has changed since it was loaded" in caplog.text and not read(files_of(model, disk), 1)
