import os
import sys
from unittest import mock

import pytest
import torch

from trunkline.common.errors import StartupError
from trunkline.offline.bucket import Bucket
from trunkline.worker.checkpoints.shared_memory import map_host_memory, require_allocated, tensors_in


def test_a_descriptor_that_is_replaced_after_its_check_gives_no_other_file(tmp_path, monkeypatch):
    (bucket := Bucket(256)).add("a", torch.full((256,), 7, dtype=torch.uint8))
    memory, readlink = bucket.take()["memory"], os.readlink
    (tmp_path / "other").write_bytes(bytes(256))

    def replace_after(path):
        name = readlink(path)
        with open(tmp_path / "other") as other:
            os.dup2(other.fileno(), memory["descriptor"])
        return name

    monkeypatch.setattr(os, "readlink", replace_after)
    assert map_host_memory(**memory).tolist() == [7] * 256


MIB = 2**20
# Each mapping's start and size, and the start of its reserved range. All lie end to end.
MAPPINGS = [
    (2 * MIB, 2 * MIB, 2 * MIB),
    (4 * MIB, 2 * MIB, 4 * MIB),
    (6 * MIB, 2 * MIB, 4 * MIB),
    (8 * MIB, MIB, 8 * MIB),
]


@pytest.mark.parametrize(
    ("base", "allocated"), [(2 * MIB, 2 * MIB), (4 * MIB, 4 * MIB), (8 * MIB, MIB)], ids=["plain", "expandable", "last"]
)
def test_only_bytes_of_the_handles_own_allocation_are_taken(monkeypatch, base, allocated):
    def mapping(address):
        return next(((0, *each) for each in MAPPINGS if 0 <= address - each[0] < each[1]), (500, None, None, None))

    driver = mock.Mock(
        cuMemGetAddressRange=lambda address: mapping(address)[:3],
        cuPointerGetAttribute=lambda _, address: mapping(address)[::3],
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", mock.Mock(driver=driver))
    for offset in (0, 512, allocated - 1):
        require_allocated(base, offset, allocated - offset)
    for offset, size in [(0, allocated + 1), (1, allocated), (allocated, 1), (2**40, 2**40)]:
        with pytest.raises(StartupError, match=f"has {allocated} bytes, too few for {size} at the offset {offset}"):
            require_allocated(base, offset, size)


def test_tensors_of_any_dtype_and_layout_arrive_as_they_were_when_added():
    values = torch.randn(6, 10)
    sent = {"transposed": values.T, "scalar": values[0, 0], "bytes": values[0, :3].to(torch.uint8)}
    sent |= {"parameter": torch.nn.Parameter(values.bfloat16()), "fp8": values.to(torch.float8_e4m3fn), "again": values}
    expected, bucket = {name: tensor.detach().float().clone() for name, tensor in sent.items()}, Bucket(2001)
    for name, tensor in sent.items():
        bucket.add(name, tensor)
    values.zero_()
    fields = bucket.take()
    dtypes = [dtype.removeprefix("torch.") for dtype in fields["dtypes"]]
    memory, headers = (
        map_host_memory(**fields["memory"]),
        [*zip(sent, dtypes, map(tuple, fields["shapes"]), strict=True)],
    )
    arrived = {name: tensor.float() for name, tensor in tensors_in(memory, headers, fields["offsets"])}
    torch.testing.assert_close(arrived, expected, rtol=0, atol=0)
    for start, offset in [(0, 2), (0, 1764), (1, 0)]:
        with pytest.raises(StartupError, match="not within the shared memory, or is not aligned"):
            next(tensors_in(torch.from_numpy(memory.numpy()[start:]), headers[:1], [offset]))
