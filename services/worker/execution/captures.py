"""A step's captures on the device, in buffers that graphs can hold."""

from collections import Counter

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.common.captures import CAPTURES, ROUTED_EXPERTS, CaptureSpec
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.inputs import token_count
from trunkline.worker.kernels.host_copy import download, staged, upload
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, PADDING, REPLAY, RUN_TOP_K
from trunkline.worker.layers.builder import Builder, Limits
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.step import StepPlan


def enabled_captures(settings: Settings, builder: Builder, model: Decoder) -> dict[str, CaptureSpec]:
    """The captures that this worker records, with the model's shapes."""
    declared = builder.captures
    specs = {name: replace(CAPTURES[name], shape=(declared.count((name, width)), width)) for name, width in declared}
    for moe in model.expert_layers[:1]:
        spec = replace(CAPTURES[ROUTED_EXPERTS], shape=(model.layer_count, moe.spec.top_k))
        specs[ROUTED_EXPERTS] = replace(spec, dtype="uint8") if moe.spec.experts <= 256 else spec
    for name, spec in CAPTURES.items():
        if spec.flag and not getattr(settings, spec.flag[2:].replace("-", "_")):
            specs.pop(name, None)
        elif spec.flag and name not in specs:
            raise StartupError(f"{spec.flag}: this model has no {spec.source}")
    return specs


def stage_captures(specs: dict[str, CaptureSpec], builder: Builder) -> dict[str, CaptureSpec]:
    """The same for the layers that `builder` has built. Routes keep their shape, since a replay gives every layer's."""
    counts = Counter(name for name, _ in builder.captures)
    own = {name: replace(spec, shape=(counts[name], spec.shape[1])) for name, spec in specs.items() if counts[name]}
    return own | {name: spec for name, spec in specs.items() if name == ROUTED_EXPERTS}


class CaptureBuffer:
    """Layers gather the wanted tokens' rows into it. Unless the capture is large, every token is wanted."""

    def __init__(self, spec: CaptureSpec, limits: Limits, device: torch.device) -> None:
        rows = min(spec.rows_per_step + limits.decode_tokens, limits.step_tokens) if spec.large else limits.step_tokens
        self._tokens = torch.arange(rows, device=device) * (not spec.large)
        self._rows = torch.empty(spec.shape[0], rows, spec.shape[1], dtype=getattr(torch, spec.dtype), device=device)
        self._is_large = spec.large
        self._asking: list[int] = []

    def write(self, tokens: list[int]) -> None:
        """A graph gathers a fixed number of rows. Those that nobody wants come from the first token."""
        if tokens != self._asking:
            padded = tokens + [0] * (len(self._asking) - len(tokens))
            self._tokens[: len(padded)].copy_(staged(padded, torch.int64, self._tokens.device), non_blocking=True)
            self._asking = tokens

    def read(self, size: int) -> tuple[Tensor, Tensor]:
        return self._tokens[:size], self._rows[:, :size]

    def download(self, tokens: int) -> Tensor | None:
        count = len(self._asking) if self._is_large else tokens
        return download(self._rows[:, :count].transpose(0, 1)) if count else None


class Routes:
    """The routed experts, which need no `CaptureBuffer`: the routers write them here, and the experts read them."""

    def __init__(self, model: Decoder, spec: CaptureSpec | None, groups: range, own: int, max_tokens: int) -> None:
        """`groups` are the attention groups whose tokens this rank routes. With a `spec`, requests see routes."""
        self.spec, self._groups, self._own = spec, groups, groups.index(own)
        own_layers, top_k, device = model.builder.layers, model.top_k, model.add_norm.device
        self._stage = slice(own_layers.start, own_layers.stop)
        self.layers = [moe.layer - own_layers.start for moe in model.expert_layers]  # Among those that it downloads.
        rows = -(-len(groups) * max_tokens // 8) * 8  # Keeps every layer's part aligned alike.
        self._ids = torch.zeros(model.layer_count, rows, top_k, dtype=EXPERT_ID_DTYPE, device=device)
        self._modes = torch.zeros(rows, dtype=torch.int8, device=device)
        self._modes_written = b""

    def write(self, plans: list[StepPlan], size: int) -> None:
        modes = np.full((len(self._groups), size), PADDING, dtype=np.int8)
        for index, plan in enumerate(plans[group] for group in self._groups):
            modes[index, : token_count(plan)] = RUN_TOP_K
            row = len(plan.decode_slots)
            for chunk in plan.chunks:
                if span := chunk.replayed.get(ROUTED_EXPERTS):
                    assert self.spec
                    ids = np.frombuffer(span.values, self.spec.dtype).reshape(-1, *self.spec.shape)
                    first = row + span.start - chunk.start
                    modes[index, first : first + len(ids)] = REPLAY
                    given = upload(ids.astype(np.int16), EXPERT_ID_DTYPE, self._ids.device)
                    self._ids.narrow(1, index * size + first, len(ids)).copy_(given.transpose(0, 1))
                row += len(chunk.token_ids)
        if (written := modes.tobytes()) != self._modes_written:
            self._modes[: modes.size].copy_(staged(modes.ravel(), torch.int8, self._ids.device), non_blocking=True)
            self._modes_written = written

    def skip(self, is_padding: Tensor) -> None:
        """Marks more of the tokens that were written as padding."""
        self._modes[: len(is_padding)].masked_fill_(is_padding, PADDING)
        self._modes_written = b""

    def read(self, size: int) -> tuple[Tensor, Tensor]:
        """Each token's mode, and [layers, tokens, top_k] ids."""
        rows = len(self._groups) * size
        return self._modes[:rows], self._ids[:, :rows]

    def download(self, size: int, tokens: int) -> Tensor:
        """[tokens, this stage's layers, top_k]: the host would take milliseconds to put a prompt's in that order."""
        return download(self._ids[self._stage].narrow(1, self._own * size, tokens).transpose(0, 1))
