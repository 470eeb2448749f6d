"""Reading parts of stored tensors in pieces."""

import pytest
import torch
from safetensors.torch import save_file

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints import streaming, upload
from trunkline.worker.checkpoints.files import Header

TENSORS = {
    "stack": torch.arange(600.0).view(3, 10, 20),
    "codes": torch.arange(77, dtype=torch.uint8).view(7, 11),
    "half": torch.arange(9, dtype=torch.bfloat16),
    "number": torch.tensor(2.5),
}


@pytest.fixture(params=["cpu", *(pytest.param(way, marks=pytest.mark.gpu) for way in ("cuda", "cuda, no compiler"))])
def device(monkeypatch, request):
    if "no compiler" in request.param:
        monkeypatch.setattr(upload, "compiled_reader", lambda: None)
    return torch.device("cpu" if request.param == "cpu" else "cuda:0")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE_BYTES", 50)
    monkeypatch.setattr(upload, "_HALF_BYTES", 16)
    monkeypatch.setattr(streaming, "_PIECES_AHEAD", 2)
    monkeypatch.setattr(streaming, "_RUN_BYTES", 1000)
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_parts_may_overlap_leave_gaps_and_cross_pieces(path, device):
    wanted = [
        ("codes", (slice(1, 6), slice(0, 11))),
        ("stack", (slice(2, 3), slice(0, 10), slice(0, 20))),
        ("stack", (slice(0, 3), slice(4, 6), slice(5, 15))),
        ("stack", (slice(1, 2), slice(0, 1), slice(3, 4))),
        ("half", (slice(1, 9),)),
        ("number", ()),
    ]
    parts = dict(streaming.stream([Header(path).part(*each) for each in wanted], device))
    assert [parts[number].tolist() for number in range(6)] == [TENSORS[name][at].tolist() for name, at in wanted]


def test_a_file_that_shrinks_stops_the_start(path, device):
    part = Header(path).part("stack", ())
    path.write_bytes(path.read_bytes()[: part.end - 1])
    with pytest.raises(StartupError, match="ends too early"):
        list(streaming.stream([part], device))


@pytest.mark.gpu
def test_memory_is_not_refilled_while_queued_work_reads_it(path):
    tensors = {f"{number:02}": torch.full([300], float(number)) for number in range(40)}
    save_file(tensors, path)
    copies = {}
    for number, part in streaming.stream([Header(path).part(name, ()) for name in tensors], torch.device("cuda:0")):
        torch.cuda._sleep(10_000_000)
        copies[number] = part.clone()
    assert [copies[number].tolist() for number in range(40)] == [each.tolist() for each in tensors.values()]
