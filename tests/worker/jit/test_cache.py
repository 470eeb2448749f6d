"""A damaged file in a kernel cache is built again."""

import subprocess
import sys

import pytest
import torch

from trunkline.worker.jit.cache import KernelCache
from trunkline.worker.kernels.table import CrashGuard, KernelTable

DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 3],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
}


@pytest.fixture(autouse=True)
def own_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


def damage_files(folder, change, pattern="*"):
    files = [path for path in (folder / "cache").rglob(pattern) if path.is_file() and path.stat().st_size]
    assert files
    for path in files:
        content = path.read_bytes()
        path.unlink()  # A library that this process has mapped must keep its pages.
        path.write_bytes(change(content))


@pytest.mark.parametrize("damage", DAMAGE)
def test_machine_code_is_built_again_once(tmp_path, damage):
    cache, builds = KernelCache(torch.device("cpu")), []

    def build():
        builds.append(None)
        return b"machine code " * 9

    code = cache.built("kernel", build)
    damage_files(tmp_path, DAMAGE[damage])
    assert [cache.built("kernel", build) for _ in range(2)] == [code, code] and len(builds) == 2


def test_a_c_library_is_built_again(tmp_path):
    """In a child, since loading a truncated library ends the process with SIGBUS."""
    (source := tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    program = f"""
import os, pathlib
from trunkline.worker.jit.c_compiler import load_compiled
from trunkline.worker.jit.cache import KernelCache
source, folder = pathlib.Path({str(source)!r}), pathlib.Path({str(tmp_path / "cache")!r})
def start():
    if not (child := os.fork()):
        os._exit(load_compiled(source).answer())
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
start()
for change in (lambda path: os.truncate(path, 5000), lambda path: (path.unlink(), path.mkdir())):
    change(max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize))
    start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split() == ["42"] * 3


@pytest.mark.parametrize("damage", DAMAGE)
def test_triton_misses_a_damaged_file(tmp_path, damage):
    cache = pytest.importorskip("triton.runtime.cache")
    KernelTable({}, CrashGuard())
    manager = cache.get_cache_manager("ab" * 32)
    for _ in range(2):
        group = {name: manager.put(b"machine code " * 9, name) for name in ("kernel.cubin", "kernel.json")}
        manager.put_group("kernel.json", group)
        assert manager.get_group("kernel.json") == group and manager.get_file("kernel.cubin") == group["kernel.cubin"]
        damage_files(tmp_path, DAMAGE[damage], "*.cubin")
        assert manager.get_group("kernel.json") is None and manager.get_file("kernel.cubin") is None
