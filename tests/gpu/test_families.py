"""More families at their real widths on a GPU, on fast kernels and in CUDA graphs, against transformers."""

import json
import random

import pytest

from tests.support import families
from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.servers import serving

FLAGS = "--max-total-tokens 4096 --chunked-prefill-size 1536 --max-running-requests 8"
DRAFTS = "--speculative-algorithm NEXTN --speculative-disable-backoff"
FEW = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
SHARED_INDEXER = {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"]}
# As many heads as one rank of four has, since transformers takes 0.3 GB for each.
KDA = families.GLM5_NEXT.read_config()["text_config"]["linear_attn_config"] | {"num_heads": 16}
KDA_THEN_MLA = {"linear_attn_config": KDA, "mlp_layer_types": ["dense", "sparse"]}
KDA_THEN_MLA |= {"layer_types": ["linear_attention", "deepseek_sparse_attention"]}
SMALL_TABLE = {"ngram_vocab_size_base": 10_000, "ple_layer_ids": [1]}
SMALL_TABLE |= {"layer_types": ["linear_attention", "full_attention"]}
BLOCKS = {"sparse_attention_freq": [0, 1], "sparse_num_index_heads": 4, "sparse_index_dim": 128}
BLOCKS |= {"sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_local_block": 1}
DENSE_THEN_SPARSE = {"moe_layer_freq": [0, 1], "sparse_attention_config": BLOCKS}
WINDOW_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 700}
# As many heads as one rank of four has.
SMALL_MUSE = {"num_attention_heads": 32, "num_key_value_heads": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
SMALL_MUSE |= {"layer_rope_theta": [5e5, 0], "audio_config": {"hidden_sizes": [8] * 4}}
SMALL_NEMOTRON = {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "n_routed_experts": 32}
SMALL_NEMOTRON |= {"mamba_num_heads": 32, "n_groups": 2}


def case(name, release, sizes, gib):
    seconds = 160 if gib >= 12 else 90  # The large ones must start early, or they wait for memory until the end.
    return pytest.param(release, FEW | sizes, id=name, marks=pytest.mark.gpu(gib=gib, seconds=seconds))


@pytest.mark.parametrize(
    ("release", "sizes"),
    [
        case("glm_moe_dsa", families.GLM5, EXPERTS | SHARED_INDEXER, 12),
        case("glm5_next", families.GLM5_NEXT, EXPERTS | KDA_THEN_MLA, 14),
        case("glm4_moe", families.GLM4, EXPERTS, 9),
        case("glm4_moe_lite", families.GLM4_LITE, EXPERTS, 6),
        case("kimi_k25", families.KIMI_K25, EXPERTS, 12),
        case("minimax_m2", families.MINIMAX_M2, {"num_local_experts": 8, "num_experts_per_tok": 3}, 6),
        case(
            "minimax_m3",
            families.MINIMAX_M3,
            DENSE_THEN_SPARSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
            12,
        ),
        case("qwen3_5", families.QWEN3_5, {"layer_types": ["linear_attention", "full_attention"]}, 10),
        case("qwen4_exp", families.QWEN4_EXP, SMALL_TABLE | {"num_experts": 16}, 8),
        case("muse_spark", families.MUSE_SPARK, WINDOW_THEN_FULL | SMALL_MUSE, 14),
        case("gemma4", families.GEMMA4, WINDOW_THEN_FULL | {"num_experts": 16}, 6),
        case("gemma4_dense", families.GEMMA4_DENSE, WINDOW_THEN_FULL, 6),
        case("nemotron_h", families.NEMOTRON, SMALL_NEMOTRON, 10),
        case("qwen2", families.QWEN2, {}, 6),
        case("mistral", families.MISTRAL, {"sliding_window": 700}, 6),
        case("mixtral", families.MIXTRAL, {"num_local_experts": 4, "num_hidden_layers": 1}, 9),
    ],
)
def test_at_real_widths(tmp_path, release, sizes):
    if release is families.MUSE_SPARK:
        pytest.importorskip("transformers.models.muse_spark")
    folder, twin = release.write(tmp_path, sizes, device="cuda")
    judge, rng = Judge(twin), random.Random(0)
    has_experts, has_head = judge.exact.has_experts, bool(release.head) or release is families.NEMOTRON
    flags = FLAGS.split() + DRAFTS.split() * has_head + ["--enable-return-routed-experts"] * has_experts
    # The longest takes two chunks. Past 2,048 tokens an indexer discards.
    lengths = 1, 17, 130, 2200 if judge.exact.has_indexer else 1600
    prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]
    sampling = {"max_new_tokens": 24, "temperature": 1, "ignore_eos": True, "sampling_seed": 1}
    request = {"input_ids": prompts, "sampling_params": sampling, "return_routed_experts": has_experts, **SCORED}
    with serving(folder, *flags) as server:
        assert "torch" not in json.dumps(server.http.get("/server_info").json()["kernels"]), server.log
        assert "without CUDA graphs" not in server.log
        cold, cached = server.generate(**request, logprob_start_len=0), server.generate(**request)
    assert cached[-1]["meta_info"]["cached_tokens"] >= 1536
    assert not has_head or all(answer["meta_info"]["spec_num_proposed_drafts"] for answer in cached)
    judge.check(prompts * 2, cold + cached)
