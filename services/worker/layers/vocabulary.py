"""From token ids to vectors, and back to logits."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.dense import Linear
from trunkline.worker.layers.builder import Builder


class Vocabulary:
    def __init__(self, builder: Builder, size: int, hidden: int, *, tied: bool, logit_scale: float = 1.0) -> None:
        weights = builder.weights
        self.size = size
        self._embedding = weights.declare(size, hidden, dummy=Dummy(std=1.0))
        weights.read_into(self._embedding, "model.embed_tokens.weight")
        if tied:
            self._head = self._embedding
            weights.ignore("lm_head.weight")  # Some tied checkpoints store it again.
        else:
            self._head = weights.declare(size, hidden, dummy=Dummy(std=hidden**-0.5))
            weights.read_into(self._head, "lm_head.weight")
        self._logit_scale = logit_scale
        self._product = builder.op(
            Linear,
            inputs=hidden,
            outputs=size,
            has_bias=False,
            out_dtype=torch.float32,
            most_tokens=builder.limits.logit_rows,
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, self._embedding)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        self._product(hidden, self._head, None, out)
        return out if self._logit_scale == 1 else out.mul_(self._logit_scale)
