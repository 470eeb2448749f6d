"""The pre-norm decoder that the families share. A family chooses its sublayers."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import Join
from trunkline.worker.layers.moe import MixtureOfExperts
from trunkline.worker.layers.vocabulary import Vocabulary
from trunkline.worker.parallel.communicator import Partial, Placement


class Sublayer(Protocol):
    placement: Placement  # Of its input.

    def __call__(self, x: Tensor, batch: Batch) -> Partial: ...


class Decoder:
    def __init__(
        self,
        builder: Builder,
        config: Config,
        make_layer: Callable[[int, str], tuple[Sublayer, Sublayer]],
        *,
        prefix: str = "model",
        gain_offset: float = 0.0,
        embedding_scale: float = 1.0,
        sublayer_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        """`make_layer` takes a layer's index and name, and returns its attention and its feed-forward block."""
        config.expect("hidden_act", "silu")
        hidden, size = config.size("hidden_size"), config.size("vocab_size")
        tied = config.get(bool, "tie_word_embeddings", default=False)
        self.layer_count = config.size("num_hidden_layers")
        self.vocabulary = Vocabulary(
            builder, f"{prefix}.embed_tokens", size, hidden, tied=tied, logit_scale=logit_scale
        )
        self.add_norm = builder.op(
            AddNorm, width=hidden, eps=config.get(float, "rms_norm_eps"), gain_offset=gain_offset
        )
        self._sublayers: list[Sublayer] = []
        norms = []
        for index in range(self.layer_count):
            name = f"{prefix}.layers.{index}"
            self._sublayers += make_layer(index, name)
            norms += [f"{name}.input_layernorm", f"{name}.post_attention_layernorm"]
        placements = [*(sublayer.placement for sublayer in self._sublayers), Placement.OWN]
        self._first_join, *self._joins = (
            Join(builder, norm, hidden, sublayer_scale if index else embedding_scale, placements[index])
            for index, norm in enumerate([*norms, f"{prefix}.norm"])
        )

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return [sublayer for sublayer in self._sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, batch: Batch) -> Tensor:
        """Returns each token's hidden state after the final norm."""
        embedded = self.vocabulary.embed(batch.token_ids)
        residual = torch.zeros_like(embedded.values)
        x = self._first_join(embedded, residual)
        for sublayer, join in zip(self._sublayers, self._joins, strict=True):
            x = join(sublayer(x, batch), residual)
        return x
