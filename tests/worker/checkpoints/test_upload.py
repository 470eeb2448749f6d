"""The C loop that reads a file for a GPU, with a driver that puts off every copy until it is awaited."""

import ctypes
import os
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p

import pytest
import torch

from trunkline.worker.checkpoints import upload

HALF, CONTENT = 16, bytes(range(200))


class LazyDriver:
    def __init__(self, copy_status=0):
        self.queued, self.done, self.marks, self.copy_status = [], 0, {}, copy_status
        self.pinned = ctypes.create_string_buffer(2 * HALF)
        self.functions = (
            CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)(self.copy),
            CFUNCTYPE(c_int, c_void_p, c_void_p)(self.record),
            CFUNCTYPE(c_int, c_void_p)(self.wait),
        )
        pointers = (ctypes.cast(function, c_void_p) for function in self.functions)
        self.lane = upload.UploadSlot(*pointers, None, 1, 2, ctypes.addressof(self.pinned), HALF)

    def copy(self, target, source, size, _):
        self.queued.append((target, source, size))
        return self.copy_status

    def record(self, event, _):
        self.marks[event] = len(self.queued)
        return 0

    def wait(self, event):
        while self.done < self.marks.get(event, 0):
            ctypes.memmove(*self.queued[self.done])
            self.done += 1
        return 0


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bytes").write_bytes(CONTENT)
    with open(tmp_path / "bytes", "rb") as opened:
        yield opened.fileno()


@pytest.mark.parametrize("size", [0, 1, HALF, HALF + 1, 2 * HALF, 193])
def test_exactly_the_asked_bytes_have_arrived_on_return(file, size):
    driver, target = LazyDriver(), torch.zeros(size + 1, dtype=torch.uint8)
    driver.lane.upload(file, 7, target[:size])
    assert bytes(target.tolist()) == CONTENT[7 : 7 + size] + b"\0"


def test_a_failure_names_its_cause_and_leaves_no_copy_on_its_way(file, tmp_path):
    driver, refusing, target = LazyDriver(), LazyDriver(copy_status=1), torch.zeros(100, dtype=torch.uint8)
    with pytest.raises(OSError, match="ends too early"):
        driver.lane.upload(file, 150, target)
    assert driver.done == len(driver.queued) == 3
    with pytest.raises(OSError, match="driver could not copy"):
        refusing.lane.upload(file, 0, target)
    with pytest.raises(OSError, match="Is a directory"):
        driver.lane.upload(folder := os.open(tmp_path, os.O_RDONLY), 0, target)
    os.close(folder)


def test_a_host_without_a_compiler_is_told_why_loading_is_slow(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    assert upload.compiled_reader.__wrapped__() is None
    assert "C compiler" in caplog.text


def test_the_compilers_complaint_is_logged(monkeypatch, caplog, tmp_path):
    (tmp_path / "cc").write_text("#!/bin/sh\necho errno.h is missing >&2; exit 1")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert upload.compiled_reader.__wrapped__() is None
    assert "errno.h is missing" in caplog.text


def test_the_reader_is_compiled_only_at_the_first_start(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert upload.compiled_reader.__wrapped__()
    monkeypatch.setenv("PATH", "")
    assert upload.compiled_reader.__wrapped__()
