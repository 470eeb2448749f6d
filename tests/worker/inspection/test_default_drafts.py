"""A checkpoint's MTP head drafts unless that would refuse what works without it. A start and the check agree."""

import logging

import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.marks import slow
from tests.support.updates import rewritten
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.engine.startup import allocate_cache
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.inspection.default_drafts import with_default_drafts
from trunkline.worker.inspection.model import inspect_model
from trunkline.worker.layout import RankInfo

WITH_HEAD = [name for name, family in SMALL.items() if family.has_head]
FLAGS = {"device": "cpu", "dtype": "float32", "context_length": 2048, "max_running_requests": 4}
FC = "mtp.fc.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return SMALL["qwen3_next"].write(tmp_path_factory.mktemp("model"))[0]


@pytest.fixture
def choose(caplog):
    def chosen(folder, **flags):
        """The settings that a worker starts with, and its warnings."""
        settings = Settings(model_path=str(folder), **FLAGS | flags)
        caplog.clear()
        started = with_default_drafts(settings, RankInfo())
        warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        stored = None if settings.load_format == "dummy" else list_tensors(folder)
        report = inspect_model(settings, folder, stored, None, False)
        assert report.problems == [] and report.given.drafts == started.drafts
        assert [each.partition(": ")[2] for each in warnings] == [*filter(None, [report.draft_obstacle])]
        return started, warnings

    return chosen


@pytest.mark.parametrize("family", [name if name == "deepseek_v3" else slow(name) for name in WITH_HEAD])
def test_every_head_drafts(choose, family, tmp_path):
    settings, warnings = choose(SMALL[family].write(tmp_path)[0])
    assert (settings.drafts, warnings) == (3, [])
    weights = LoadedModel(settings).weights
    plain = LoadedModel(Settings(model_path=settings.model_path, **FLAGS)).weights
    assert [*plain.expected_names] == [name for name in weights.expected_names if name not in weights.draft_names]
    assert len(plain.in_memory()) == len(weights.in_memory()) and plain.bytes < weights.bytes


@pytest.mark.parametrize(
    ("flags", "drafts"),
    [
        ({"speculative_algorithm": "none"}, 0),
        ({"load_format": "dummy"}, 0),
        ({"speculative_algorithm": "auto", "speculative_num_steps": 2}, 2),
        ({"max_total_tokens": 333}, 3),
    ],
)
def test_flags_that_decide_without_a_warning(choose, folder, flags, drafts):
    settings, warnings = choose(folder, **flags)
    assert (settings.drafts, warnings) == (drafts, [])
    assert LoadedModel(settings).settings.drafts == drafts


def test_a_checkpoint_without_a_head_gets_no_warning(choose, folder, tmp_path):
    headless = rewritten(folder, tmp_path / "a", lambda own: {k: v for k, v in own.items() if "mtp." not in k})
    for each in (headless, write_checkpoint(tmp_path / "b", "qwen3")):
        settings, warnings = choose(each)
        assert (settings.drafts, warnings) == (0, [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: {name: each for name, each in own.items() if name != FC}, f"lacks the tensor {FC}"),
        (lambda own: own | {FC: own[FC][1:]}, f"{FC} has the shape"),
        (lambda own: own | {FC: own[FC].to(torch.int8)}, f"{FC} is stored as torch.int8"),
    ],
)
def test_a_head_that_cannot_be_loaded_is_passed_over_unless_a_flag_asks_for_it(choose, folder, tmp_path, change, words):
    damaged = rewritten(folder, tmp_path, change)
    settings, [warning] = choose(damaged)
    assert words in warning and not LoadedModel(settings).settings.drafts
    asked = Settings(model_path=str(damaged), speculative_algorithm="NEXTN", **FLAGS)
    assert words in inspect_model(asked, damaged, list_tensors(damaged), None, False).problems[0]


def test_a_flag_that_does_not_go_with_the_head_wins(choose, folder):
    settings, [warning] = choose(folder, speculative_draft_model_path="other")
    assert not settings.drafts and "--speculative-draft-model-path" in warning
    settings = Settings(model_path=str(folder), enable_deterministic_inference=True, **FLAGS)
    assert not with_default_drafts(settings, RankInfo()).drafts


def test_the_head_never_shortens_the_longest_sequence(choose, folder):
    def layout(settings):
        return allocate_cache(LoadedModel(settings), settings.context_length)

    least = {"max_total_tokens": 2048, "max_running_requests": 1}
    needed = layout(choose(folder, **least)[0]).device_bytes
    settings, warnings = choose(folder, kv_cache_memory_bytes=needed, **least)
    assert (settings.drafts, warnings, layout(settings).max_sequence_length) == (3, [], 2048)
    settings, [warning] = choose(folder, kv_cache_memory_bytes=needed - 1, **least)
    assert not settings.drafts and "not 2,048" in warning and layout(settings).max_sequence_length == 2048


@pytest.mark.parametrize("family", ["qwen3_next", slow("deepseek_v32"), slow("glm5_next"), slow("qwen4_exp")])
def test_a_head_of_nans_changes_no_output(family, tmp_path):
    def spoil(tensors):
        [name] = (name for name in tensors if name.endswith(("hnorm.weight", "pre_fc_norm_hidden.weight")))
        return tensors | {name: tensors[name] * torch.nan}

    spoilt = rewritten(SMALL[family].write(tmp_path)[0], tmp_path / "spoilt", spoil)
    prompts = [[*range(3, 40)], [7]]
    plain, drafted = (
        Engine(spoilt, speculative_algorithm=algorithm, max_total_tokens=512).generate(prompts, 6)
        for algorithm in ("NONE", "AUTO")
    )
    assert [each.tokens for each in drafted] == [each.tokens for each in plain] and drafted[0].drafts
