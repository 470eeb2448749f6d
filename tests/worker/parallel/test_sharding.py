import numpy as np
import pytest

from tests.support import ranks, stepping
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.meta_weights import meta_weights
from trunkline.common.errors import StartupError
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.parallel.sharding import Sharding

PROMPT = np.random.default_rng(0).integers(3, 259, 31).tolist()


@pytest.mark.parametrize(
    ("family", "overrides", "layout"),
    [
        # Biases, a tied vocabulary that does not divide, and more ranks than key-value heads.
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, ParallelLayout(tp=4)),
        ("granitemoe", {}, ParallelLayout(tp=4, ep=2, attn_dp=2)),
        ("qwen3_moe", {}, ParallelLayout(tp=4, ep=4, attn_dp=2, all_to_all=True)),
    ],
)
def test_every_rank_agrees_with_a_single_one(tmp_path, family, overrides, layout):
    folder, settings = (
        write_checkpoint(tmp_path, family, **overrides),
        {"enable_return_routed_experts": "moe" in family},
    )
    tokens, logprobs, routes = stepping.generate(stepping.start(folder, **settings), PROMPT, 4)
    for result in ranks.on_ranks(layout, ranks.generate, folder, PROMPT, 4, settings):
        assert result[0] == tokens
        np.testing.assert_allclose(result[1], logprobs, atol=1e-4)
        np.testing.assert_array_equal(result[2], routes)


@pytest.mark.parametrize(("is_quantized", "multiple"), [(True, 32), (False, 16)])
@pytest.mark.parametrize("dim", [96, 640, 704, 768, 2112, 2688, 2880, 40])
@pytest.mark.parametrize("tp", [1, 2, 4, 8])
def test_shards_of_channels_are_uneven_only_to_get_multiples_that_kernels_take(dim, tp, is_quantized, multiple):
    ranks = [Sharding(RankInfo(ParallelLayout(tp=tp), rank=rank)) for rank in range(tp)]
    shards = [rank.expert_dim(dim, is_quantized=is_quantized) for rank in ranks]
    sizes = [shard.size for shard in shards]
    assert shards == [rank.mlp_dim(dim, is_quantized=is_quantized) for rank in ranks]
    assert [channel for shard in shards for channel in range(dim)[shard.span]] == [*range(dim)]
    assert sizes[0] == max(sizes) <= min(sizes) + 32 and min(sizes) > 0
    assert dim % 32 or dim < 32 * tp or not any(size % multiple for size in sizes)
    assert dim % (tp * multiple) or sizes == [dim // tp] * tp


@pytest.mark.parametrize("layout", [ParallelLayout(tp=4), ParallelLayout(tp=4, ep=4)])
def test_a_rank_holds_only_its_share(layout):
    share = meta_weights(CONFIGS / "Qwen3-30B-A3B", RankInfo(layout, rank=3)).bytes
    assert share == pytest.approx(2 * 30_532_122_624 / 4, rel=0.002)


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        (
            "Qwen3-30B-A3B",
            ParallelLayout(tp=3),
            "32 attention heads .* --tp-size 1, 2, 4, 8, 16, 32; or --attn-dp-size 3$",
        ),
        ("Qwen3-30B-A3B", ParallelLayout(tp=6, ep=6, attn_dp=6), "128 experts .* --ep-size 1, 2$"),
        (
            "Qwen3-30B-A3B-NVFP4",
            ParallelLayout(tp=32),
            "groups of 16.* --tp-size 1, 2, 4, 8, 16; or --ep-size 2, 4, 8, 16, 32$",
        ),
    ],
)
def test_a_refusal_names_the_sizes_that_work(model, layout, message):
    with pytest.raises(StartupError, match=message):
        meta_weights(CONFIGS / model, RankInfo(layout))
