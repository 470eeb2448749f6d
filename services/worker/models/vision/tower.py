"""The vision transformer of Qwen3-VL and Qwen3.5. Every rank that has the embedding has all of it.

It encodes one image at a time, in chunks that may be spread over several steps. A chunk runs one block for a range of
the image's tokens. Patches are ordered so that those of a token are neighbours.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline.common.models.vision import ServedVision, VisionSpec
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.layers.builder import Builder

PREFIX = "model.visual."
_NORM_EPS = 1e-6
_SLICE_TOKENS = 2048  # Bounds the temporary memory.
# On Hopper torch may prefer cuDNN's, which builds a plan on the host for each new shape. Most chunks have a new one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def tensor_shapes(spec: VisionSpec) -> dict[str, tuple[int, ...]]:
    """By name, after `PREFIX`."""
    dim, joined = spec.dim, spec.dim * spec.merge**2
    modules: dict[str, tuple[int, ...]] = {"patch_embed.proj": (dim, 3, spec.frames, spec.patch, spec.patch)}
    block = {"norm1": (dim,), "attn.qkv": (3 * dim, dim), "attn.proj": (dim, dim), "norm2": (dim,)}
    block |= {"mlp.linear_fc1": (spec.mlp_dim, dim), "mlp.linear_fc2": (dim, spec.mlp_dim)}
    for index in range(spec.depth):
        modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    for number, merger in enumerate(_mergers(spec)):
        modules[f"{merger}.norm"] = (joined if number else dim,)  # Deepstack joins a token's patches before the norm.
        modules |= {f"{merger}.linear_fc1": (joined, joined), f"{merger}.linear_fc2": (spec.out_dim, joined)}
    shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (spec.position_side**2, dim)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _mergers(spec: VisionSpec) -> list[str]:
    return ["merger", *(f"deepstack_merger_list.{number}" for number in range(len(spec.deepstack)))]


class VisionTower:
    def __init__(self, builder: Builder, vision: ServedVision) -> None:
        self._spec = spec = vision.spec
        self._vision, self._device, self._group = vision, builder.device, spec.merge**2
        self.weights: dict[str, Tensor] = {}
        for name, shape in tensor_shapes(spec).items():
            dummy = Dummy(std=math.prod(shape[1:]) ** -0.5) if shape[1:] else Dummy(float(name.endswith("weight")))
            self.weights[name] = builder.weights.read_into(builder.weights.declare(*shape, dummy=dummy), PREFIX + name)
        self.weight_bytes = sum(weight.nbytes for weight in self.weights.values())
        patches = vision.max_tokens * self._group
        self._residual = builder.scratch("tower residual", patches, spec.dim)
        self._keys_values = builder.scratch("tower keys and values", patches, 2, spec.heads, spec.dim // spec.heads)
        # For each block, the features that are made from its output.
        self._outputs = [
            [n for n, own in enumerate((spec.depth - 1, *spec.deepstack)) if own == i] for i in range(spec.depth)
        ]

    def begin(self, pixels: Tensor, rows: int, columns: int) -> None:
        """Starts an image of that many tokens, from its uint8 RGB values, and forgets the one before."""
        spec, merge, side = self._spec, self._spec.merge, self._spec.patch
        self._tokens = rows * columns
        by_token = pixels.view(rows, merge, side, columns, merge, side, 3).permute(0, 3, 1, 4, 6, 2, 5)
        patches = by_token.reshape(-1, 3, 1, side, side)
        axes = (torch.arange(size * merge, dtype=torch.float32, device=self._device) for size in (rows, columns))
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
        places = grid.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2)  # Row and column.
        half = spec.dim // spec.heads // 2
        frequencies = spec.rope_theta ** -(torch.arange(0, half, 2, dtype=torch.float32, device=self._device) / half)
        angles = (places[:, :, None] * frequencies).view(-1, 1, half)
        self._turns = torch.polar(torch.ones_like(angles), angles)
        # grid_sample takes the column first, and both between -1 and 1.
        points = (2 * places / places[-1].clamp(min=1) - 1).flip(1)
        table = self.weights["pos_embed.weight"].T.float().reshape(1, -1, spec.position_side, spec.position_side)
        normalization = upload([self._vision.pixel_scale, self._vision.pixel_shift], torch.float32, self._device)
        scale, shift = normalization[..., None, None, None]
        weight, bias = self._module("patch_embed.proj")
        for part in self._slices(0, self._tokens):
            values = (patches[part] * scale + shift).to(weight.dtype).expand(-1, -1, spec.frames, -1, -1)
            learned = functional.grid_sample(table, points[None, None, part], "bilinear", "border", align_corners=True)
            embedded = functional.linear(values.flatten(1), weight.flatten(1), bias)
            torch.add(embedded, learned[0, :, 0].T.to(weight.dtype), out=self._residual[part])

    def run(self, start: int, stop: int, features: Tensor, rows: Tensor) -> None:
        """Does that part of the work, which counts tokens block after block. It must go on where the last call ended.

        Token i gets `features[:, rows[i]]`: its embedding, and then its deepstack features.
        """
        tokens = self._tokens
        for block in range(start // tokens, -(-stop // tokens)):
            first, end = max(start - block * tokens, 0), min(stop - block * tokens, tokens)
            if not first:
                self._store_keys(f"blocks.{block}")
            for part in self._slices(first, end):
                self._run_block(f"blocks.{block}", part)
                for number in self._outputs[block]:
                    own = rows[part.start // self._group : part.stop // self._group]
                    features[number, own] = self._merge(_mergers(self._spec)[number], self._residual[part])

    def _slices(self, first: int, end: int) -> list[slice]:
        """The patches of those tokens."""
        starts = range(first, end, _SLICE_TOKENS)
        return [slice(start * self._group, min(start + _SLICE_TOKENS, end) * self._group) for start in starts]

    def _store_keys(self, block: str) -> None:
        """Every patch attends to all others, so their keys and values come before any of the block's output."""
        weight, bias = (each[self._spec.dim :] for each in self._module(f"{block}.attn.qkv"))
        for part in self._slices(0, self._tokens):
            stored = self._keys_values[part]
            torch.addmm(bias, self._norm(f"{block}.norm1", self._residual[part]), weight.T, out=stored.flatten(1))
            self._rotate(stored[:, 0], part)

    def _run_block(self, block: str, part: slice) -> None:
        x, keys_values = self._residual[part], self._keys_values[: self._tokens * self._group]
        weight, bias = (each[: self._spec.dim] for each in self._module(f"{block}.attn.qkv"))
        queries = functional.linear(self._norm(f"{block}.norm1", x), weight, bias).unflatten(1, (self._spec.heads, -1))
        self._rotate(queries, part)
        query, key, value = (each.transpose(0, 1)[None] for each in (queries, *keys_values.unbind(1)))
        with sdpa_kernel(_ATTENTION):
            attended = functional.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)
        x += self._linear(f"{block}.attn.proj", attended.flatten(1))
        x += self._mlp(f"{block}.mlp", self._norm(f"{block}.norm2", x), "tanh")

    def _rotate(self, heads: Tensor, part: slice) -> None:
        """RoPE, in place. It leaves each pair of channels side by side, which changes no attention score."""
        pairs = heads.unflatten(2, (2, -1)).mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        torch.view_as_complex(pairs).mul_(self._turns[part])
        heads.copy_(pairs.flatten(2))

    def _merge(self, merger: str, patches: Tensor) -> Tensor:
        return self._mlp(merger, self._norm(f"{merger}.norm", patches).view(-1, self._group * self._spec.dim), "none")

    def _mlp(self, name: str, x: Tensor, approximation: str) -> Tensor:
        hidden = functional.gelu(self._linear(f"{name}.linear_fc1", x), approximate=approximation)
        return self._linear(f"{name}.linear_fc2", hidden)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._module(name)
        return functional.layer_norm(x.view(-1, len(weight)), weight.shape, weight, bias, _NORM_EPS)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._module(name))

    def _module(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
