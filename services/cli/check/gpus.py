"""The GPUs that can be planned for, with their makers' peak figures."""

import re
from typing import Annotated, Any

import msgspec

from trunkline.cli.errors import CommandError
from trunkline.common.models.report import Devices

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
_MOST_GPUS = 1024


class Gpu(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    memory_gib: _Positive  # As CUDA reports it.
    capability: tuple[int, int]
    terabytes_per_second: _Positive
    teraflops: _Positive  # Dense bfloat16.
    link_gigabytes_per_second: _Positive  # To the other GPUs of its node, in one direction.
    network_gigabytes_per_second: _Positive = 50  # To other nodes: a 400 Gbit/s card for each GPU.
    per_node: Annotated[int, msgspec.Meta(ge=1)] = 8


GPUS = {
    "A100": Gpu(79.2, (8, 0), 2.04, 312, 300, 25),
    "L40S": Gpu(44.4, (8, 9), 0.864, 362, 32, 25),
    "H20": Gpu(95.0, (9, 0), 4.0, 148, 450),
    "H100": Gpu(79.2, (9, 0), 3.35, 989, 450),
    "H200": Gpu(139.8, (9, 0), 4.8, 989, 450),
    "B200": Gpu(178.4, (10, 0), 8.0, 2250, 900),
}


def find_gpu(name: str, overrides: dict[str, Any]) -> Gpu | None:
    """`name` may be the driver's, such as "NVIDIA A100-SXM4-80GB". None if it is unknown and nothing describes it."""
    known = next((GPUS[word] for word in re.findall("[A-Z0-9]+", name.upper()) if word in GPUS), None)
    if not (known or overrides):
        return None
    try:
        return msgspec.convert((msgspec.structs.asdict(known) if known else {}) | overrides, Gpu)
    except msgspec.ValidationError as error:
        raise CommandError(f"--gpu-spec does not describe the {name}: {error}") from None


def planned_devices(text: str, overrides: dict[str, Any], ranks: int) -> Devices:
    """`text` is a value of --gpus. Without a count, there is a GPU for each of the `ranks`."""
    match = re.fullmatch(r"(?:([0-9]{1,9}) *[x×] *)?(.*)", text.strip(), re.IGNORECASE | re.DOTALL)
    assert match
    count, name = int(match[1] or ranks), match[2]
    if not 1 <= count <= _MOST_GPUS:
        raise CommandError(f"--gpus must count from 1 to {_MOST_GPUS} GPUs, not {count}")
    if not (gpu := find_gpu(name, overrides)):
        raise CommandError(
            f"--gpus must be like 8xH200, with one of {', '.join(GPUS)}, not {text!r}; --gpu-spec describes another GPU"
        )
    return Devices(name, count, int(gpu.memory_gib * 2**30), gpu.capability)
