"""Every fast kernel: the op that it implements, the name that users see, and when it runs."""

import enum
import importlib
from typing import cast

from trunkline.worker.kernels.ops.base import OpT


class Use(enum.Flag):
    GPU = enum.auto()
    CPU = enum.auto()
    ON_REQUEST = enum.auto()  # On a GPU, if a flag names it.
    # Batch-invariant kernels. An op's last one defines its bits, and an earlier one is used only if it gives the same.
    DETERMINISTIC_GPU = enum.auto()
    DETERMINISTIC_CPU = enum.auto()


GPU, CPU, ON_REQUEST, DETERMINISTIC_GPU, DETERMINISTIC_CPU = Use

# In order of preference. A path is "module.Class" under `fast`.
KERNELS = [
    ("linear", "hopper", "gemm.hopper.HopperLinear", GPU),
    ("linear", "triton", "gemm.triton.TritonLinear", GPU),
    ("linear", "flashinfer_trtllm", "gemm.flashinfer.TrtllmLinear", ON_REQUEST),
    ("linear", "c", "cpu.decode.CpuLinear", CPU),
    ("linear", "invariant_hopper", "gemm.invariant.InvariantHopperLinear", DETERMINISTIC_GPU),
    ("linear", "invariant", "gemm.invariant.InvariantLinear", DETERMINISTIC_GPU),
    ("linear", "one_tile", "gemm.invariant.OneTileLinear", DETERMINISTIC_GPU),
    ("linear", "invariant", "cpu.invariant.CpuInvariantLinear", DETERMINISTIC_CPU),
    ("swiglu", "triton", "norm_activation.TritonSwiGlu", GPU | DETERMINISTIC_GPU),
    ("swiglu", "invariant", "cpu.invariant.CpuInvariantSwiGlu", DETERMINISTIC_CPU),
    ("add_norm", "triton", "norm_activation.TritonAddNorm", GPU | DETERMINISTIC_GPU),
    ("add_norm", "c", "cpu.decode.CpuAddNorm", CPU),
    ("add_norm", "invariant", "cpu.invariant.CpuInvariantAddNorm", DETERMINISTIC_CPU),
    ("slot_mapping", "triton", "attention.rope.TritonSlotMapping", GPU | DETERMINISTIC_GPU),
    ("rope_store", "triton", "attention.rope.TritonRopeStore", GPU | DETERMINISTIC_GPU),
    ("rope_store", "c", "cpu.decode.CpuRopeStore", CPU),
    ("cross_head_norm", "triton", "cross_head_norm.TritonCrossHeadNorm", GPU | DETERMINISTIC_GPU),
    ("gate_heads", "triton", "attention.rope.TritonGateHeads", GPU | DETERMINISTIC_GPU),
    ("gate_heads", "invariant", "cpu.invariant.CpuInvariantGateHeads", DETERMINISTIC_CPU),
    ("decode_attention", "gluon", "attention.gluon_decode.GluonDecodeAttention", GPU),
    ("decode_attention", "triton", "attention.triton.TritonDecodeAttention", GPU),
    ("decode_attention", "trtllm_mha", "attention.trtllm.TrtllmDecodeAttention", ON_REQUEST),
    ("decode_attention", "c", "cpu.decode.CpuDecodeAttention", CPU),
    ("decode_attention", "invariant", "attention.invariant.InvariantDecodeAttention", DETERMINISTIC_GPU),
    ("prefill_attention", "gluon", "attention.gluon_prefill.GluonPrefillAttention", GPU),
    ("prefill_attention", "flashinfer", "attention.flashinfer.FlashInferPrefillAttention", GPU),
    ("prefill_attention", "triton", "attention.triton.TritonPrefillAttention", GPU),
    ("prefill_attention", "trtllm_mha", "attention.trtllm.TrtllmPrefillAttention", ON_REQUEST),
    ("prefill_attention", "invariant", "attention.invariant.InvariantPrefillAttention", DETERMINISTIC_GPU),
    ("prefill_attention", "invariant", "cpu.invariant.CpuInvariantPrefillAttention", DETERMINISTIC_CPU),
    ("delta_decode", "triton", "gated_delta_net.decode.TritonDeltaDecode", GPU),
    ("delta_decode", "invariant", "gated_delta_net.invariant.InvariantDeltaDecode", DETERMINISTIC_GPU),
    ("delta_decode", "invariant", "cpu.invariant_delta.CpuInvariantDeltaDecode", DETERMINISTIC_CPU),
    ("delta_drafts", "triton", "gated_delta_net.decode.TritonDeltaDrafts", GPU),
    ("delta_drafts", "invariant", "gated_delta_net.invariant.InvariantDeltaDrafts", DETERMINISTIC_GPU),
    ("delta_drafts", "invariant", "cpu.invariant_delta.CpuInvariantDeltaDrafts", DETERMINISTIC_CPU),
    ("delta_prefill", "triton", "gated_delta_net.prefill.TritonDeltaPrefill", GPU),
    ("delta_prefill", "invariant", "gated_delta_net.invariant.InvariantDeltaPrefill", DETERMINISTIC_GPU),
    ("delta_prefill", "invariant", "cpu.invariant_delta.CpuInvariantDeltaPrefill", DETERMINISTIC_CPU),
    ("gated_add", "triton", "norm_activation.TritonGatedAdd", GPU | DETERMINISTIC_GPU),
    ("gated_add", "invariant", "cpu.invariant.CpuInvariantGatedAdd", DETERMINISTIC_CPU),
    ("route", "triton", "moe.topk_softmax.TritonRoute", GPU | DETERMINISTIC_GPU),
    ("map_experts", "triton", "moe.expert_map.TritonMapExperts", GPU),
    ("experts", "hopper", "gemm.hopper.HopperExperts", GPU),
    ("experts", "triton", "moe.experts.TritonExperts", GPU),
    ("experts", "flashinfer_trtllm", "gemm.flashinfer.TrtllmExperts", ON_REQUEST),
    ("experts", "flashinfer_cutlass", "gemm.flashinfer.CutlassExperts", ON_REQUEST),
    ("experts", "c", "cpu.decode.CpuExperts", CPU),
    ("experts", "invariant_hopper", "gemm.invariant.InvariantHopperExperts", DETERMINISTIC_GPU),
    ("experts", "invariant", "gemm.invariant.InvariantExperts", DETERMINISTIC_GPU),
    ("experts", "one_tile", "gemm.invariant.OneTileExperts", DETERMINISTIC_GPU),
    ("experts", "invariant", "cpu.invariant.CpuInvariantExperts", DETERMINISTIC_CPU),
    ("lora", "triton", "lora.triton.TritonLora", GPU),
    ("lora_experts", "triton", "lora.triton.TritonLoraExperts", GPU),
    ("sample", "triton", "sampling.TritonSample", GPU | DETERMINISTIC_GPU),
    ("sample", "c", "cpu.decode.CpuSample", CPU),
    ("latent_attention", "gluon", "mla.gluon_attention.GluonMla", GPU),
    ("latent_attention", "triton", "mla.attention.TritonMla", GPU),
    ("latent_attention", "invariant", "mla.invariant.InvariantMla", DETERMINISTIC_GPU),
    ("latent_attention", "invariant", "cpu.invariant.CpuInvariantMla", DETERMINISTIC_CPU),
    ("latent_prefill", "gluon", "mla.gluon_prefill.GluonLatentPrefill", GPU),
    ("latent_prefill", "triton", "mla.prefill.TritonLatentPrefill", GPU),
    ("select_rows", "triton", "mla.indexer_topk.TritonIndexerTopK", GPU | DETERMINISTIC_GPU),
    ("select_rows", "invariant", "cpu.invariant.CpuInvariantIndexerTopK", DETERMINISTIC_CPU),
    ("fetch_entries", "triton", "mla.entry_buffer.TritonFetchEntries", GPU | DETERMINISTIC_GPU),
    ("norm_rope", "triton", "mla.inputs.TritonNormRope", GPU | DETERMINISTIC_GPU),
    ("index_rope", "triton", "mla.inputs.TritonIndexRope", GPU | DETERMINISTIC_GPU),
    ("grouped_linear", "hopper", "gemm.hopper.HopperGroupedLinear", GPU),
    ("grouped_linear", "triton", "gemm.grouped.TritonGroupedLinear", GPU),
    ("grouped_linear", "invariant", "gemm.invariant.InvariantGroupedLinear", DETERMINISTIC_GPU),
    ("grouped_linear", "one_tile", "gemm.invariant.OneTileGroupedLinear", DETERMINISTIC_GPU),
    ("grouped_linear", "invariant", "cpu.invariant.CpuInvariantGroupedLinear", DETERMINISTIC_CPU),
    ("compress", "triton", "mla.inputs.TritonCompress", GPU | DETERMINISTIC_GPU),
    ("compress", "invariant", "cpu.invariant.CpuInvariantCompress", DETERMINISTIC_CPU),
    ("pool_keys", "triton", "mla.inputs.TritonPoolKeys", GPU | DETERMINISTIC_GPU),
    ("pool_keys", "invariant", "cpu.invariant.CpuInvariantPoolKeys", DETERMINISTIC_CPU),
    ("hyper_connect", "triton", "hyper_connection.TritonHyperConnect", GPU | DETERMINISTIC_GPU),
    ("hyper_connect", "invariant", "cpu.invariant.CpuInvariantHyperConnect", DETERMINISTIC_CPU),
    ("sparse_attention", "triton", "attention.sparse.TritonSparseAttention", GPU),
    ("sparse_attention", "invariant", "mla.invariant.InvariantSparseAttention", DETERMINISTIC_GPU),
    ("sparse_attention", "invariant", "cpu.invariant.CpuInvariantSparseAttention", DETERMINISTIC_CPU),
    ("select_blocks", "triton", "attention.block_topk.TritonBlockTopK", GPU | DETERMINISTIC_GPU),
    ("select_blocks", "invariant", "cpu.invariant.CpuInvariantBlockTopK", DETERMINISTIC_CPU),
    ("inject_norm", "triton", "gated_streams.TritonInjectNorm", GPU | DETERMINISTIC_GPU),
    ("mix_streams", "triton", "gated_streams.TritonMixStreams", GPU),
    ("mix_streams", "one_tile", "gated_streams.OneTileMixStreams", DETERMINISTIC_GPU),
    ("mix_streams", "invariant", "cpu.invariant.CpuInvariantMixStreams", DETERMINISTIC_CPU),
    ("ngram_lookup", "triton", "ngram_embedding.TritonNgramLookup", GPU | DETERMINISTIC_GPU),
    ("ngram_inject", "triton", "ngram_embedding.TritonNgramInject", GPU | DETERMINISTIC_GPU),
    ("ngram_inject", "invariant", "cpu.invariant.CpuInvariantNgramInject", DETERMINISTIC_CPU),
    ("activate", "triton", "moe.activation.TritonActivate", GPU | DETERMINISTIC_GPU),
    ("activate", "invariant", "cpu.invariant.CpuInvariantActivate", DETERMINISTIC_CPU),
    ("sandwich_norm", "triton", "norms.TritonSandwichNorm", GPU | DETERMINISTIC_GPU),
    ("concat_norms", "triton", "norms.TritonConcatNorms", GPU | DETERMINISTIC_GPU),
    ("head_norm", "triton", "norms.TritonHeadNorm", GPU | DETERMINISTIC_GPU),
    ("head_norm", "invariant", "cpu.invariant.CpuInvariantHeadNorm", DETERMINISTIC_CPU),
    ("gated_group_norm", "triton", "norms.TritonGatedGroupNorm", GPU | DETERMINISTIC_GPU),
    ("gated_group_norm", "invariant", "cpu.invariant.CpuInvariantGatedGroupNorm", DETERMINISTIC_CPU),
    ("normed_sum", "triton", "norms.TritonNormedSum", GPU | DETERMINISTIC_GPU),
    ("normed_sum", "invariant", "cpu.invariant.CpuInvariantNormedSum", DETERMINISTIC_CPU),
    ("cap_logits", "triton", "norms.TritonCapLogits", GPU | DETERMINISTIC_GPU),
    ("scored_route", "triton", "moe.topk_grouped.TritonGroupedTopK", GPU | DETERMINISTIC_GPU),
    ("scored_route", "invariant", "cpu.invariant.CpuInvariantGroupedTopK", DETERMINISTIC_CPU),
]
OPS = list(dict.fromkeys(op for op, *_ in KERNELS))


def kernel_paths(op_name: str, uses: Use = GPU | CPU | ON_REQUEST) -> dict[str, str]:
    """The op's kernels that have one of these uses, by name. The default gives those that `--kernels` may name."""
    return {name: path for op, name, path, its_uses in KERNELS if op == op_name and its_uses & uses}


def load_kernel(op: OpT, path: str) -> OpT:
    module, _, name = path.rpartition(".")
    return cast(OpT, op.as_kernel(getattr(importlib.import_module(f"trunkline.worker.kernels.fast.{module}"), name)))
