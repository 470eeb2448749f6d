"""A step's routed experts on the device: those that the routers choose, and those that they must take again."""

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.execution.inputs import token_count
from trunkline.worker.kernels.host_copy import download, staged, upload
from trunkline.worker.kernels.ops.moe import CHOOSE, EXPERT_ID_DTYPE, PADDING, REPLAY
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.state import PagedState
from trunkline.worker.step import StepPlan


class Routes:
    def __init__(self, model: Decoder, entry: PagedState | None, groups: range, own: int, most_tokens: int) -> None:
        """`groups` are the attention groups whose tokens this rank routes. With an `entry`, requests see routes."""
        self.entry, self._groups, self._own = entry, groups, groups.index(own)
        self.layers = [moe.layer for moe in model.expert_layers]
        top_k, device = max((moe.spec.top_k for moe in model.expert_layers), default=0), model.add_norm.device
        rows = -(-len(groups) * most_tokens // 8) * 8  # Keeps every layer's part aligned alike.
        self._ids = torch.zeros(model.layer_count, rows, top_k, dtype=EXPERT_ID_DTYPE, device=device)
        self._modes = torch.zeros(rows, dtype=torch.int8, device=device)
        self._modes_written = b""

    def write(self, plans: list[StepPlan], size: int) -> None:
        modes = np.full((len(self._groups), size), PADDING, dtype=np.int8)
        for index, plan in enumerate(plans[group] for group in self._groups):
            modes[index, : token_count(plan)] = CHOOSE
            row = len(plan.decode_slots)
            for chunk in plan.chunks:
                if chunk.routes:
                    assert self.entry
                    ids = np.frombuffer(chunk.routes, self.entry.dtype).reshape(-1, *self.entry.shape)
                    first = row + chunk.routes_offset
                    modes[index, first : first + len(ids)] = REPLAY
                    given = upload(ids.astype(np.int16), EXPERT_ID_DTYPE, self._ids.device)
                    self._ids.narrow(1, index * size + first, len(ids)).copy_(given.transpose(0, 1))
                row += len(chunk.token_ids)
        if (written := modes.tobytes()) != self._modes_written:
            self._modes[: modes.size].copy_(staged(modes.ravel(), torch.int8, self._ids.device), non_blocking=True)
            self._modes_written = written

    def read(self, size: int) -> tuple[Tensor, Tensor]:
        """Each token's mode, and [layers, tokens, top_k] ids."""
        rows = len(self._groups) * size
        return self._modes[:rows], self._ids[:, :rows]

    def download(self, size: int, tokens: int) -> Tensor:
        """[tokens, layers, top_k]: the host would take milliseconds to put a prompt's in that order."""
        return download(self._ids.narrow(1, self._own * size, tokens).transpose(0, 1).contiguous())
