"""The pre-norm decoder that the families share. A family chooses its sublayers."""

from collections.abc import Callable
from typing import Any, Protocol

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


class ResidualRule(Protocol):
    """A join. Only it knows what the residual is."""

    def empty_residual(self, embedded: Tensor) -> Any: ...

    def __call__(self, output: Partial, residual: Any) -> Tensor: ...


class Decoder:
    def __init__(
        self,
        builder: Builder,
        config: Config,
        make_layer: Callable[[int, str], tuple[Sublayer, Sublayer]],
        *,
        prefix: str = "model",
        tables: tuple[str, str] | None = None,
        make_join: Callable[[int, Placement], ResidualRule] | None = None,
        gain_offset: float = 0.0,
        embedding_scale: float = 1.0,
        sublayer_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        """`make_layer` takes a layer's index and name, and returns its attention and its feed-forward block.

        `tables` names the embedding and the head. `make_join` makes the join before the sublayer of that number.
        """
        config.expect("hidden_act", "silu")
        hidden, size = config.size("hidden_size"), config.size("vocab_size")
        tied = config.get(bool, "tie_word_embeddings", default=False)
        self.layer_count = config.size("num_hidden_layers")
        tables = tables or (f"{prefix}.embed_tokens", "lm_head")
        self.vocabulary = Vocabulary(builder, *tables, size, hidden, tied=tied, logit_scale=logit_scale)
        self.add_norm = builder.op(
            AddNorm, width=hidden, eps=config.get(float, "rms_norm_eps"), gain_offset=gain_offset
        )
        self._sublayers: list[Sublayer] = []
        norms: list[str] = []
        for index in range(self.layer_count):
            name = f"{prefix}.layers.{index}".removeprefix(".")
            self._sublayers += make_layer(index, name)
            norms += [f"{name}.input_layernorm", f"{name}.post_attention_layernorm"]
        norms.append(f"{prefix}.norm")

        def adding_join(index: int, placement: Placement) -> ResidualRule:
            return Join(builder, norms[index], hidden, sublayer_scale if index else embedding_scale, placement)

        placements = [*(sublayer.placement for sublayer in self._sublayers), Placement.OWN]
        self._first_join, *self._joins = map(make_join or adding_join, range(len(placements)), placements)

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return [sublayer for sublayer in self._sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, batch: Batch) -> Tensor:
        """Returns each token's hidden state after the final norm."""
        embedded = self.vocabulary.embed(batch.token_ids)
        residual = self._first_join.empty_residual(embedded.values)
        x = self._first_join(embedded, residual)
        for sublayer, join in zip(self._sublayers, self._joins, strict=True):
            x = join(sublayer(x, batch), residual)
        return x
