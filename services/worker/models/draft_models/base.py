"""What EAGLE3 and DFlash share: a few dense layers, the target's residuals, and a vocabulary."""

import itertools

import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.draft_models import DraftSpec
from trunkline.common.models.specs import GqaSpec, MlpSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.layers.linear import Linear, Mlp
from trunkline.worker.parallel.communicator import Partial, Placement


class DraftNorm:
    """The communicator's fused norm has the target's epsilon and offset, so a draft model applies its own."""

    def __init__(self, builder: Builder, name: str, dim: int | None = None) -> None:
        self._op = op = builder.op(AddNorm, dim=dim or builder.spec.hidden_size, eps=builder.spec.norm_eps)
        self._weight = builder.weights.parameter(f"{name}.weight", op.dim, dummy=1.0, dtype=op.dtype)
        self._communicator = builder.communicator

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._op(x, 1.0, torch.zeros_like(x), self._weight, out := torch.empty_like(x))
        return out

    def join(self, output: Partial, residual: Tensor) -> Tensor:
        """Adds a sublayer's output to the residual, in place, and returns the norm of that."""
        return self._communicator.join_by(
            lambda total, out: self._op(total, 1.0, residual, self._weight, out), output, Placement.OWN
        )


class DraftModel:
    def __init__(self, builder: Builder, spec: DraftSpec, target: EmbeddingAndHead) -> None:
        """`builder` has the draft model's own spec and weights. What those lack is taken from `target`."""
        self.spec, self._target, weights, hidden = spec, target, builder.weights, builder.hidden
        self._communicator = builder.communicator
        for unused in "t2d", "verifier_":
            weights.ignore(unused)
        # [tokens, target layers, hidden]: the target writes those of each step.
        self.target_states = builder.buffer("target residuals", len(spec.target_layers), hidden.size)
        self._fc = Linear(builder, hidden.times(len(spec.target_layers)), [("fc", hidden)], quantizable=False)
        self._embedding = (
            EmbeddingAndHead(builder, "embed_tokens", None) if weights.has("embed_tokens.weight") else target
        )
        self._head, self._offsets = None, None
        is_reduced = spec.draft_vocab_size < spec.model.vocab_size
        if is_reduced or weights.has("lm_head.weight"):  # Every rank has all of it, and so needs no collective.
            rows, sequences = Shard.whole(spec.draft_vocab_size), builder.limits.decode_tokens
            options = {"quantizable": False, "out_dtype": torch.float32, "max_tokens": sequences}
            self._head = Linear(builder, hidden, [("lm_head", rows)], **options)  # type: ignore[arg-type]
        if is_reduced or weights.has("d2t"):
            self._offsets = weights.declare(spec.draft_vocab_size, dummy=Dummy(), dtype=torch.int32)
            weights.read("d2t", (Shard.whole(spec.draft_vocab_size),), self._load_offsets)

        first, self._attentions, self._mlps = len(builder.states), list[GroupedQueryAttention](), list[Mlp]()
        self._names = [f"layers.{index}" for index in range(len(spec.model.layers))]
        if weights.has("midlayer.input_layernorm.weight"):
            self._names[0] = "midlayer"
        for name, (attention, mlp) in zip(self._names, spec.model.layers, strict=True):
            assert isinstance(attention, GqaSpec) and isinstance(mlp, MlpSpec)
            if not weights.is_dummy:  # A config's model_type does not always tell.
                attention = replace(attention, qk_norm=weights.has(f"{name}.self_attn.q_norm.weight"))
            self._attentions.append(self._make_attention(builder, attention, f"{name}.self_attn"))
            self._mlps.append(Mlp(builder, mlp, f"{name}.mlp"))
        # Windowed layers keep whole sequences too: a pool of their own would restrict the target's prefix hits.
        builder.states[first:] = [replace(entry, is_draft=True, window=None) for entry in builder.states[first:]]
        norms = (f"{name}.{norm}_layernorm" for name in self._names for norm in ("input", "post_attention"))
        self._norms = [DraftNorm(builder, name) for name in (*norms, "norm")]

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the draft vocabulary."""
        return self._head(hidden) if self._head else self._target.draft_logits(hidden)

    def best(self, hidden: Tensor) -> Tensor:
        """The target's ids of the likeliest tokens."""
        ids = self.logits(hidden).argmax(1)
        return ids.int() if self._offsets is None else ids.int() + self._offsets[ids]

    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str) -> GroupedQueryAttention:
        raise NotImplementedError

    def _embed(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the first norm of them."""
        embedded = self._embedding.embed(token_ids)
        total = torch.zeros_like(embedded.values)
        return total, self._norms[0].join(embedded, total)

    def _run_layers(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """From the first attention's input to the final norm. It updates `residual`."""
        sublayers = itertools.chain.from_iterable(zip(self._attentions, self._mlps, strict=True))
        for sublayer, norm in zip(sublayers, self._norms[1:], strict=True):
            x = norm.join(sublayer(x, batch), residual)  # type: ignore[operator]
        return x

    def _load_offsets(self, stored: Tensor) -> None:
        assert self._offsets is not None
        ids = stored.long() + torch.arange(len(stored), device=stored.device)
        if ids.min() < 0 or ids.max() >= self.spec.model.vocab_size:
            raise StartupError("The draft model's d2t leads outside the model's vocabulary")
        self._offsets.copy_(stored)
