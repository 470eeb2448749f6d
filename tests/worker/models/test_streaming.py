"""Reading parts of stored tensors in pieces."""

import pytest
import torch
from safetensors.torch import save_file

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints import streaming
from trunkline.worker.checkpoints.files import Header

CPU = torch.device("cpu")
TENSORS = {
    "stack": torch.arange(600.0).view(3, 10, 20),
    "codes": torch.arange(77, dtype=torch.uint8).view(7, 11),
    "half": torch.arange(9, dtype=torch.bfloat16),
    "number": torch.tensor(2.5),
}


@pytest.fixture(params=["mapped", "copied as for a GPU"])
def path(tmp_path, monkeypatch, request):
    if request.param != "mapped":
        monkeypatch.setattr(streaming, "_mapped", lambda runs: streaming._copied(runs, CPU))
    monkeypatch.setattr(streaming, "_PIECE_BYTES", 50)
    monkeypatch.setattr(streaming, "_PINNED_BYTES", 16)
    monkeypatch.setattr(streaming, "_PIECES_AHEAD", 2)
    monkeypatch.setattr(streaming, "_RUN_BYTES", 1000)
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_parts_may_overlap_leave_gaps_and_cross_pieces(path):
    wanted = [
        ("codes", (slice(1, 6), slice(0, 11))),
        ("stack", (slice(2, 3), slice(0, 10), slice(0, 20))),
        ("stack", (slice(0, 3), slice(4, 6), slice(5, 15))),
        ("stack", (slice(1, 2), slice(0, 1), slice(3, 4))),
        ("half", (slice(1, 9),)),
        ("number", ()),
    ]
    parts = dict(streaming.stream([Header(path).part(*each) for each in wanted], CPU))
    assert [parts[number].tolist() for number in range(6)] == [TENSORS[name][at].tolist() for name, at in wanted]


def test_a_file_that_shrinks_stops_the_start(path):
    part = Header(path).part("stack", ())
    path.write_bytes(path.read_bytes()[: part.end - 1])
    with pytest.raises(StartupError, match="ends too early"):
        list(streaming.stream([part], CPU))
