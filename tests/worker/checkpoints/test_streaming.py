"""Reading parts of stored tensors in pieces."""

import random

import pytest
import torch
from safetensors.torch import save_file

from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import read_header
from trunkline.worker.checkpoints import streaming, upload
from trunkline.worker.checkpoints.files import stored_part
from trunkline.worker.checkpoints.shard_loaders import ShardLoader, StackIndex, copy_stored, load_from_files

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
    monkeypatch.setattr(streaming, "_BYTES_AHEAD", 2500)
    monkeypatch.setattr(streaming, "_RANGE_BYTES", 1000)
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def part_of(path, name, selection):
    return stored_part(name, read_header(path)[name], selection)


def streamed(parts, device):
    """Each part's number and its values."""
    numbered = sorted(((part, number) for number, part in enumerate(parts)), key=lambda each: each[0].start)
    for run, view in streaming.stream(numbered, device):
        yield from ((number, view(part)) for part, number in run)


def test_parts_may_overlap_leave_gaps_and_cross_pieces(path, device):
    wanted = [
        ("codes", (slice(1, 6), slice(0, 11))),
        ("stack", (slice(2, 3), slice(0, 10), slice(0, 20))),
        ("stack", (slice(0, 3), slice(4, 6), slice(5, 15))),
        ("stack", (slice(1, 2), slice(0, 1), slice(3, 4))),
        ("half", (slice(1, 9),)),
        ("number", ()),
    ]
    parts = dict(streamed([part_of(path, *each) for each in wanted], device))
    assert [parts[number].tolist() for number in range(6)] == [TENSORS[name][at].tolist() for name, at in wanted]


def test_a_file_that_shrinks_stops_the_start(path, device):
    part = part_of(path, "stack", ())
    path.write_bytes(path.read_bytes()[: part.end - 1])
    with pytest.raises(StartupError, match="ends too early"):
        list(streamed([part], device))


def fill_stacks(stacks, stored, device):
    """Reads the tensors named NUMBER.STACK into those places. Returns how many each delivery held."""
    counts = []

    def read_of(name):
        number, stack = int(name.split(".")[0]), name.split(".")[1]

        def take(parts):
            counts.append(len(parts))
            copy_stored(stacks[stack][number : number + len(parts)], parts)

        return ShardLoader(name, (2, 3), (slice(0, 2), slice(0, 3)), take, StackIndex(stack, number))

    headers = {file: read_header(file) for file in set(stored.values())}
    load_from_files([*map(read_of, stored)], {name: headers[file][name] for name, file in stored.items()}, device)
    return counts


def test_evenly_spaced_neighbours_are_delivered_at_once(path, device):
    wanted = {stack: torch.randn(10, 2, 3) for stack in ("down", "up")}
    tensors = {f"{number}.{stack}": wanted[stack][number].clone() for stack in wanted for number in range(10)}
    save_file(tensors, path)
    stacks = {stack: torch.zeros(10, 2, 3, device=device) for stack in wanted}
    assert fill_stacks(stacks, dict.fromkeys(tensors, path), device) == [10, 10]
    torch.testing.assert_close(stacks, wanted, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("seed", range(8))
def test_stacks_are_filled_whatever_the_files_types_and_gaps(path, device, seed):
    rng, files = random.Random(seed), {path: {}, path.with_name("second"): {}}
    wanted = {stack: torch.arange(720.0).view(120, 2, 3) + first for stack, first in (("down", 0), ("up", 1000))}
    for stack, values in wanted.items():
        for number, matrix in enumerate(values):
            [tensors] = rng.choices([*files.values()], [9, 1])
            [dtype] = rng.choices([torch.float32, torch.float16], [9, 1])
            tensors[f"{number}.{stack}"] = matrix.to(dtype, copy=True)
            if rng.random() < 0.05:
                tensors[f"{number}.unread"] = torch.ones(5)
    for file, tensors in files.items():
        save_file(tensors, file)
    stored = {name: file for file, tensors in files.items() for name in tensors if "unread" not in name}
    stacks = {stack: torch.zeros(120, 2, 3, device=device) for stack in wanted}
    assert max(fill_stacks(stacks, stored, device)) > 2
    torch.testing.assert_close(stacks, wanted, rtol=0, atol=0, check_device=False)


@pytest.mark.gpu
def test_memory_is_not_refilled_while_queued_work_reads_it(path):
    tensors = {f"{number:02}": torch.full([300], float(number)) for number in range(40)}
    save_file(tensors, path)
    copies = {}
    for number, part in streamed([part_of(path, name, ()) for name in tensors], torch.device("cuda:0")):
        torch.cuda._sleep(10_000_000)
        copies[number] = part.clone()
    assert [copies[number].tolist() for number in range(40)] == [each.tolist() for each in tensors.values()]
