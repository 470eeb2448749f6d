import functools
import random

import pytest
from msgspec.structs import replace

from scripts.estimate_error import Measured, errors
from scripts.results import COMPARED_MODELS
from tests.support.checkpoints import CONFIGS
from trunkline.cli.bench.floors import Floors, ModelShape
from trunkline.cli.check import estimates
from trunkline.cli.check.estimates import Estimator, Load
from trunkline.cli.check.gpus import GPUS, find_gpu, planned_devices
from trunkline.cli.check.ranking import ranked
from trunkline.cli.errors import CommandError
from trunkline.cli.main import build_parser, serve_settings
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.worker.inspection.model import inspect_model

H200 = GPUS["H200"]


@functools.cache
def report(name, gpus):
    return inspect_model(Settings(), CONFIGS / name, None, planned_devices(gpus, {}, 1), True)


def estimator(model, layout, gpu=H200, pp=1):
    [rank] = (rank for rank in model.layouts if (rank.tp, rank.ep, rank.attn_dp, rank.pp) == (*layout, pp))
    return Estimator(model.spec, ModelShape.of(model.spec), rank, gpu)


@pytest.mark.parametrize("model", COMPARED_MODELS)
def test_decode_and_serving_are_near_what_an_h200_gave(model):
    decode, _, serving = errors(Measured(model))
    assert max(map(abs, decode + serving)) < 0.12


def test_no_layout_beats_the_floor_of_its_gpus():
    model = report("Qwen3-30B-A3B", "16xH200")
    floors = Floors(ModelShape.of(model.spec), H200.terabytes_per_second, H200.teraflops)
    for rank in model.layouts:
        for batch in (1, 64, 1024):
            seconds = estimator(model, (rank.tp, rank.ep, rank.attn_dp), pp=rank.pp).decode_seconds(batch, 2048)
            assert seconds > floors.decode_step_seconds(batch, 2048) / rank.tp / rank.pp


def test_slower_links_cost_what_a_ring_sends():
    model = report("Qwen3-30B-A3B", "16xH200")

    def extra_seconds(layout, **link):
        slow, fast = (estimator(model, layout, gpu).decode_seconds(64, 1) for gpu in (replace(H200, **link), H200))
        return (slow - fast) * estimates.LINK_SHARE

    sent = 2 * 48 * 64 * 2048 * 2  # Two all-reduces in each layer.
    assert extra_seconds((4, 1, 1), link_gigabytes_per_second=225) == pytest.approx(1.5 * sent / 450e9)
    assert extra_seconds((8, 1, 1), network_gigabytes_per_second=25) == 0
    assert extra_seconds((16, 1, 1), network_gigabytes_per_second=25) == pytest.approx(sent / 8 / 50e9)


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_the_busiest_expert_group_is_near_that_of_random_routing(tokens):
    rng, trials = random.Random(0), []
    for _ in range(300):
        used = {expert for _ in range(tokens) for expert in rng.sample(range(256), 8)}
        trials.append((len(used), max(sum(expert % 8 == group for expert in used) for group in range(8))))
    distinct, busiest = (sum(column) / len(trials) for column in zip(*trials, strict=True))
    assert estimates._busiest(distinct, 8, 256) == pytest.approx(busiest, rel=0.15)


def test_stages_raise_throughput_but_not_a_lone_requests_speed():
    whole, piped = (estimator(report("Qwen3-30B-A3B", "16xH200"), (1, 1, 1), pp=pp) for pp in (1, 4))
    assert 1 < piped.decode_seconds(256, 2048) * estimates.STAGE_BUSY_SHARE / whole.decode_seconds(64, 2048) < 1.05
    assert 1 < piped.decode_seconds(1, 2048) / whole.decode_seconds(1, 2048) < 1.1


def test_a_model_that_needs_two_nodes_is_offered_as_a_pipeline_that_serve_accepts():
    layouts = ranked(report("DeepSeek-V3", "16xH100"), GPUS["H100"], Load(512, 2048, 256))
    assert any(each.flags.startswith("--tp 8 --pp-size 2 ") for each in layouts)
    for each in layouts:
        arguments = build_parser().parse_args(["serve", "M", *each.flags.split(), "--dist-init-addr", "node:1"])
        settings = resolve_parallel(serve_settings(arguments))
        assert (settings.replica_ranks, settings.node_ranks) == (16, 8)


def test_long_prompts_for_latent_attention_rank_dp_attention_first():
    model = report("DeepSeek-V3", "8xH200")
    unstaged = replace(model, layouts=[rank for rank in model.layouts if rank.pp == 1])
    best, *_, worst = ranked(unstaged, H200, Load(128, 30_000, 1000))
    assert (best.rank.attn_dp, worst.rank.attn_dp) == (8, 1)
    assert worst.speed.running == worst.cache_tokens // 31_000 < best.speed.running


def test_gpus_are_found_by_the_drivers_name_or_described():
    assert find_gpu("NVIDIA A100-SXM4-80GB", {}) == GPUS["A100"] and find_gpu("NVIDIA H2000", {}) is None
    assert planned_devices("4 x h100", {"memory_gib": 1}, 1).memory_bytes == 2**30
    for text, spec in (("8xTPU", {}), ("0xH100", {}), ("H100", {"teraflops": 0}), ("TPU", {"memory_gib": 1})):
        with pytest.raises(CommandError, match="--gpu"):
            planned_devices(text, spec, 1)
