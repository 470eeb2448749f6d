"""The pre-norm decoder that the families share. A family chooses its sublayers."""

from collections.abc import Callable, Iterable

from torch import Tensor

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.layers.join import Join
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.models.draft_head import DraftHead, MakeHead
from trunkline.worker.models.stack import MakeJoin, ResidualRule, Stack, Sublayer, usual_norms
from trunkline.worker.parallel.communicator import Placement


class Decoder:
    def __init__(
        self,
        builder: Builder,
        config: Config,
        make_layer: Callable[[int, str], tuple[Sublayer, Sublayer]],
        *,
        prefix: str = "model",
        tables: tuple[str, str] | None = None,
        make_join: MakeJoin | None = None,
        make_head: MakeHead | None = None,
        gain_offset: float = 0.0,
        embedding_scale: float = 1.0,
        sublayer_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        """`make_layer` takes a layer's index and name, and returns its attention and its feed-forward block.

        `tables` names the embedding and the head. `make_head` is given if the checkpoint has an MTP head.
        """
        config.expect("hidden_act", "silu")
        hidden, size = config.size("hidden_size"), config.size("vocab_size")
        tied = config.get(bool, "tie_word_embeddings", default=False)
        self.layer_count = config.size("num_hidden_layers")
        tables = tables or (f"{prefix}.embed_tokens", "lm_head")
        self.vocabulary = EmbeddingAndHead(builder, *tables, size, hidden, tied=tied, logit_scale=logit_scale)
        self.add_norm = builder.op(
            AddNorm, width=hidden, eps=config.get(float, "rms_norm_eps"), gain_offset=gain_offset
        )
        names = [f"{prefix}.layers.{index}".removeprefix(".") for index in range(self.layer_count)]
        sublayers = [sublayer for index, name in enumerate(names) for sublayer in make_layer(index, name)]
        norms = usual_norms(names, f"{prefix}.norm")

        def adding_join(index: int, placement: Placement) -> ResidualRule:
            return Join(builder, norms[index], hidden, sublayer_scale if index else embedding_scale, placement)

        self._stack = Stack(sublayers, make_join or adding_join)
        self.draft_head = None
        if make_head and builder.limits.needs_draft_head:
            self.draft_head = DraftHead(builder, self.vocabulary, self.add_norm, make_head)

    @property
    def expert_layers(self) -> list[MixtureOfExperts]:
        return [sublayer for sublayer in self._stack.sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, batch: Batch) -> Tensor:
        """Returns each token's hidden state after the final norm."""
        embedded = self.vocabulary.embed(batch.token_ids)
        residual = self._stack.rule.empty_residual(embedded.values)
        hidden = self._stack(embedded, residual, batch)
        if self.draft_head:
            self.draft_head.model_states[: len(hidden)] = self._stack.rule.draft_state(residual, hidden)
        return hidden


def one_layer(builder: Builder, hidden: int, name: str, sublayers: Iterable[Sublayer], last_norm: str) -> Stack:
    norms = usual_norms([name], last_norm)
    return Stack([*sublayers], lambda index, placement: Join(builder, norms[index], hidden, 1.0, placement))
