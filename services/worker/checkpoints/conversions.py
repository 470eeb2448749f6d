"""Converts tensors from the forms that trainers hold to those of the checkpoint that is served."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import TensorError
from trunkline.common.stored_tensors import StoredTensor

# Small matrices are stacked up to this size, since launching kernels for each takes longer than running them.
STACKED_BYTES = 32 << 20

_FUSED = re.compile(r"(.+\.experts)\.(gate_up|up|down)_proj")
_SEPARATE = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,8})\.(\w+)\.weight")
_GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Quantizer(NamedTuple):
    scales_name: str
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]  # A stack of matrices to their values and scales.


@dataclass
class Conversions:
    """Layers fill this in as they declare their weights."""

    renames: dict[str, str] = field(default_factory=dict)  # A part of transformers' name to the checkpoint's.
    expert_stacks: dict[str, int] = field(default_factory=dict)  # How many experts each stacked tensor has.
    quantizers: dict[str, Quantizer] = field(default_factory=dict)  # By the name of the values.
    # Stacks that may come with their last two axes swapped: a layer's names, each with the shape of its matrices.
    transposable: list[dict[str, tuple[int, int]]] = field(default_factory=list)

    def transposed_views(
        self, stored: Mapping[str, StoredTensor], layers: slice = slice(None)
    ) -> dict[str, StoredTensor]:
        """Views of a checkpoint's transposed stacks and their scales. A square stack follows its layer's others."""
        views = {}
        for shapes in self.transposable[layers]:
            if any(name in stored and _is_swapped(stored[name].shape, shape) for name, shape in shapes.items()):
                for name in (stack + suffix for stack in shapes for suffix in ("", "_scale", "_scale_inv")):
                    if (tensor := stored.get(name)) and len(size := tensor.shape) == 3:
                        views[name] = tensor._replace(shape=(size[0], size[2], size[1]), is_transposed=True)
        return views

    def units(self, name: str, expert: int | None = None) -> list[str]:
        """The smallest pieces in which a stored tensor can be sent. They show when a worker has had all of them."""
        if name not in self.expert_stacks:
            return [name]
        return [f"{name}[{each}]" for each in (range(self.expert_stacks[name]) if expert is None else [expert])]


class ConvertedTensor(NamedTuple):
    name: str  # In the checkpoint.
    tensor: Tensor
    expert: int | None = None  # If set, the tensor is only this entry of a stack, with a first axis of 1.


class Converter:
    """For the tensors of one call. It keeps its errors for `errors`, since the sender may have more to send."""

    def __init__(self, conversions: Conversions, expected: Collection[str], read: Collection[str]) -> None:
        """`expected` are the names in the checkpoint, of which this rank uses `read`."""
        self._conversions, self._expected, self._read = conversions, expected, read
        self._halves: dict[tuple[str, int], tuple[str, int, Tensor]] = {}  # A gate or up matrix that awaits the other.
        self._unquantized: dict[Hashable, list[ConvertedTensor]] = {}  # Matrices that will be quantised together.
        self._is_transposed: dict[str, bool] = {}  # For each transposable stack whose layer has shown its form.
        self._squares: list[tuple[str, Tensor]] = []  # Square stacks, which wait for that.
        self._errors: list[TensorError] = []

    def convert(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[ConvertedTensor]:
        """A tensor that has no other form comes out as it is, for the caller to accept or refuse."""
        for name, tensor in tensors:
            for piece in self._rearranged(name, tensor):
                yield from self._quantized(piece)
        while self._squares:
            name, stack = self._squares.pop()
            if name in self._is_transposed:
                yield from self._quantized(ConvertedTensor(name, stack.mT if self._is_transposed[name] else stack))
            else:
                self._refuse(name, f"{name} is square and may be transposed: send it with its layer's other stack")
        while self._unquantized:
            yield from self._quantized_together(self._unquantized.popitem()[1])

    def errors(self) -> list[TensorError]:
        """Once all tensors have been converted."""
        return self._errors + [
            TensorError(stored, f"{name} needs its gate or up matrix in the same call")
            for (stored, _), (name, _, _) in self._halves.items()
        ]

    def _refuse(self, stored_name: str, message: str) -> None:
        self._errors.append(TensorError(stored_name, message))

    def _stored_name(self, name: str) -> str:
        if name in self._expected:
            return name
        spellings = (name.replace(*pair, 1) for pair in self._conversions.renames.items())
        return next((each for each in spellings if each in self._expected), "")

    def _rearranged(self, name: str, tensor: Tensor) -> list[ConvertedTensor]:
        if stored := self._stored_name(name):
            return self._transpose_if_needed(stored, tensor)
        pieces = None
        if _is_unquantized(tensor) and tensor.ndim == 3 and (fused := _FUSED.fullmatch(name)):
            pieces = self._split(name, fused[1], fused[2], tensor)
        elif _is_unquantized(tensor) and tensor.ndim == 2 and (separate := _SEPARATE.fullmatch(name)):
            pieces = self._stack_entry(name, separate[1], int(separate[2]), separate[3], tensor)
        return [ConvertedTensor(name, tensor)] if pieces is None else pieces

    def _transpose_if_needed(self, name: str, tensor: Tensor) -> list[ConvertedTensor]:
        """As `Conversions.transposed_views`. Quantised stacks are left as they are, so a transposed one is refused."""
        layer = next((each for each in self._conversions.transposable if name in each), None)
        if layer is None or tensor.ndim != 3:
            return [ConvertedTensor(name, tensor)]
        if len(set(layer[name])) == 1:
            self._squares.append((name, tensor))
            return []
        is_transposed = _is_unquantized(tensor) and _is_swapped(tensor.shape, layer[name])
        self._is_transposed |= dict.fromkeys(layer, is_transposed)
        return [ConvertedTensor(name, tensor.mT if is_transposed else tensor)]

    def _split(self, name: str, prefix: str, kind: str, stack: Tensor) -> list[ConvertedTensor] | None:
        for gate, up, down in _GATE_UP_DOWN:
            modules = {"gate_up": [gate, up], "up": [up], "down": [down]}[kind]
            names = [[self._stored_name(f"{prefix}.{i}.{m}.weight") for m in modules] for i in range(len(stack) + 1)]
            if not names[0][0]:
                continue
            if not all(map(all, names[:-1])) or any(names[-1]):
                self._refuse(names[0][0], f"{name} has {len(stack)} experts, which is not the number in the config")
                return []
            matrices = zip(*(part.unbind() for part in stack.tensor_split(len(modules), 1)), strict=True)
            experts = zip(names[:-1], matrices, strict=True)
            return [ConvertedTensor(*pair) for expert in experts for pair in zip(*expert, strict=True)]
        return None

    def _stack_entry(
        self, name: str, prefix: str, expert: int, module: str, matrix: Tensor
    ) -> list[ConvertedTensor] | None:
        role = next((modules.index(module) for modules in _GATE_UP_DOWN if module in modules), None)
        stored = self._stored_name(f"{prefix}.{'down' if role == 2 else 'gate_up'}_proj")
        if role is None or expert >= self._conversions.expert_stacks.get(stored, 0):
            return None
        if role == 2:
            return [ConvertedTensor(stored, matrix[None], expert)]
        if (stored, expert) not in self._halves:
            self._halves[stored, expert] = name, role, matrix
            return []
        other_name, other_role, other = self._halves.pop((stored, expert))
        if other_role == role or other.shape != matrix.shape:
            self._refuse(stored, f"{name} and {other_name} are not a gate and an up matrix of one shape")
            return []
        return [ConvertedTensor(stored, torch.cat([other, matrix] if role else [matrix, other])[None], expert)]

    def _quantized(self, piece: ConvertedTensor) -> list[ConvertedTensor]:
        """The pieces that are ready, which may be earlier ones."""
        name, tensor, expert = piece
        quantizer = self._conversions.quantizers.get(name)
        if not (quantizer and _is_unquantized(tensor) and tensor.ndim in (2, 3) and tensor.numel()):
            return [piece]
        if name not in self._read:  # Another rank's: only the names matter.
            return self._with_scales(piece, tensor, tensor)
        if tensor.ndim == 3 and expert is None:  # In parts, which bounds the temporary memory.
            parts = tensor.split(max(1, STACKED_BYTES // tensor[0].nbytes))
            return self._with_scales(piece, *map(torch.cat, zip(*map(quantizer.quantize, parts), strict=True)))
        kind = quantizer.quantize, tensor.dtype, tensor.shape
        (alike := self._unquantized.setdefault(kind, [])).append(piece)
        is_full = (len(alike) + 1) * tensor.nbytes > STACKED_BYTES
        return self._quantized_together(self._unquantized.pop(kind)) if is_full else []

    def _quantized_together(self, pieces: list[ConvertedTensor]) -> list[ConvertedTensor]:
        stack = torch.stack([piece.tensor for piece in pieces])
        results = self._conversions.quantizers[pieces[0].name].quantize(stack.flatten(0, -3))
        values, scales = (each.unflatten(0, stack.shape[:-2]).unbind() for each in results)
        return [part for each in zip(pieces, values, scales, strict=True) for part in self._with_scales(*each)]

    def _with_scales(self, piece: ConvertedTensor, values: Tensor, scales: Tensor) -> list[ConvertedTensor]:
        name, _, expert = piece
        scales_name = self._conversions.quantizers[name].scales_name
        return [ConvertedTensor(name, values, expert), ConvertedTensor(scales_name, scales, expert)]


def _is_swapped(stack: tuple[int, ...], matrix: tuple[int, int]) -> bool:
    return matrix != tuple(stack[1:]) == matrix[::-1]


def _is_unquantized(tensor: Tensor) -> bool:
    return (dtype := tensor.dtype).is_floating_point and dtype.itemsize > 1
