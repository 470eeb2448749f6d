"""Whole models that select groups of keys, on their Triton kernels in the interpreter. A trial has no real strides."""

import numpy as np
import pytest

from tests.support import families
from tests.support.conformance import assert_answers_agree, assert_indexers_agree
from tests.support.engines import Engine
from tests.support.kernels import fast_kernel
from tests.support.reference import Reference
from tests.support.speculation import FLAGS
from trunkline.worker.kernels.table import KernelTable

triton = pytest.importorskip("triton")

OPS = ("delta_decode", "delta_prefill", "pool_keys", "norm_rope", "latent_attention", "sparse_attention")
OPS += ("select_blocks", "inject_norm", "mix_streams", "ngram_lookup", "ngram_inject")
TWO = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
BLOCKS = {"sparse_attention_freq": [1], "sparse_num_index_heads": 2, "sparse_index_dim": 16, "sparse_block_size": 16}
BLOCKS |= {"sparse_topk_blocks": 2, "sparse_local_block": 1}


@pytest.mark.slow
@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for machines without a GPU")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
@pytest.mark.parametrize(
    ("family", "sizes", "length"),
    [
        ("glm5_next", TWO | {"index_topk": 8, "linear_attn_config": {"num_heads": 2, "head_dim": 16}}, 14),
        ("qwen4_exp", TWO | {"head_dim": 32, "indexer_budget": 8, "ple_layer_ids": [1], "hc_count": 2}, 14),
        ("minimax_m3_vl", {"num_hidden_layers": 1, "moe_layer_freq": [1], "sparse_attention_config": BLOCKS}, 35),
    ],
)
def test_matches_transformers(tmp_path, monkeypatch, family, sizes, length):
    write = families.SMALL[family].write
    published, wide = write(tmp_path, sizes=write.keywords["sizes"] | {"linear_conv_kernel_dim": 4} | sizes)
    pick = KernelTable._pick
    monkeypatch.setattr(
        KernelTable,
        "_pick",
        lambda self, op: ("triton", fast_kernel(op, "triton")) if op.name in OPS else pick(self, op),
    )
    engine = Engine(published, enable_return_indexer_topk=True, **FLAGS)
    prompt = np.random.default_rng(0).integers(3, 259, length).tolist()
    [answer], reference = engine.generate([prompt], 3, score_prompts=True, indexer_starts=[0]), Reference(wide)
    assert_answers_agree(reference, [answer])
    assert_indexers_agree(reference, answer.tokens, answer.indexer_topk)
