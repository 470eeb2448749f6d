"""A real pipeline behind `EngineCore`, against transformers."""

import pytest

from tests.support import pipelines
from tests.support.conformance import assert_answers_agree
from tests.support.families import SMALL
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from trunkline.worker.layout import ParallelLayout


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4"])
def test_each_stage_keeps_its_layers_in_the_host_and_disk_tiers(tmp_path, family):
    """Qwen3-Next's first stage has no layer of the paged pool."""
    (tmp_path / "model").mkdir()
    published, wide = SMALL[family].write(tmp_path / "model")
    by_tier, *_ = on_ranks(ParallelLayout(pp=3), pipelines.from_lower_tiers, published, str(tmp_path))
    for answers in by_tier:
        assert min(answer.cached_tokens for answer in answers) >= 128
        assert_answers_agree(Reference(wide), answers)
