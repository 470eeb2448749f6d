"""Qwen3.8-Flash-Next: Qwen3.5's delta nets and experts with sparse attention, between gated residual streams.

There are no layer norms but those of the streams. Before one layer, the streams gain an embedding of hashed n-grams.
"""

from trunkline.common.models.specs import AttentionSpec
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import GatedJoin
from trunkline.worker.layers.ngram_embedding import NgramEmbedding
from trunkline.worker.models.draft_head import MtpLayers, StreamsMtpInput
from trunkline.worker.models.qwen3_next import Qwen35
from trunkline.worker.models.stack import MakeJoin, Sublayer


class Qwen4Exp(Qwen35):
    def __init__(self, builder: Builder) -> None:
        self._embeddings: dict[str, NgramEmbedding] = {}  # By the join that adds it.
        super().__init__(builder)

    def make_attention(self, spec: AttentionSpec, layer: str) -> Sublayer:
        """Also builds the next layer's n-gram embedding, since the join that adds it is in this layer's stage."""
        prefix = layer.rpartition(".")[0]
        for ngrams in () if layer.startswith("mtp.") else self.builder.spec.ngram_embeddings:
            if layer == f"{prefix}.{max(ngrams.layer - 1, 0)}":
                own = f"{prefix}.{ngrams.layer}"
                self._embeddings[f"{own}.attn_hyper_connection"] = NgramEmbedding(self.builder, ngrams, f"{own}.ple")
        return super().make_attention(spec, layer)

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        names = [f"{layer}.{kind}_hyper_connection" for layer in layers for kind in ("attn", "mlp")]
        names.append(last := f"{final_prefix}hyper_connection_mixer")
        return lambda index, placement: GatedJoin(
            self.builder, name := names[index], placement, self._embeddings.get(name), is_last=name == last
        )

    def make_mtp(self) -> MtpLayers:
        spec = self.builder.spec
        assert spec.hyper_connection
        width = spec.hyper_connection.streams * spec.hidden_size  # One norm spans all streams.
        state_norm = self.builder.op(AddNorm, dim=width, eps=spec.norm_eps, norm_offset=spec.norm_offset)
        names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc_embedding", "mtp.fc_hidden"
        mtp_input = StreamsMtpInput(self.builder, self.add_norm, state_norm, *names)
        return mtp_input, self.make_stack({"mtp.layers.0": spec.mtp_layers[0]}, "mtp.")

    def stacks_experts(self, layer: str) -> bool:
        return True
