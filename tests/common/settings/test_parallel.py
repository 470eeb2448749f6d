import argparse

import pytest

from trunkline.common.errors import StartupError
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.settings.parsing import add_flags, resolve


def resolved(flags):
    add_flags(parser := argparse.ArgumentParser())
    return resolve_parallel(resolve(parser.parse_args(flags.split()), {}))


@pytest.mark.parametrize(
    ("flags", "replicas_tp_ep_groups"),
    [
        ("--tp 4", (1, 4, 1, 1)),
        ("--tp 4 --dp 4", (4, 4, 1, 1)),
        ("--tp-size 4 --ep 4 --enable-dp-attention --dp 4 --enable-dp-lm-head", (1, 4, 4, 4)),
        ("--tp 4 --attn-dp-size 2", (1, 4, 1, 2)),
        ("--tp 4 --enable-dp-attention", (1, 4, 1, 1)),
        ("--tp 4 --moe-a2a-backend all_to_all", (1, 4, 4, 1)),
        ("--tp 4 --moe-a2a-backend deepep --deepep-mode low_latency", (1, 4, 4, 1)),
        ("--tp 4 --nnodes 2 --node-rank 1 --dist-init-addr [::1]:5000", (1, 4, 1, 1)),
    ],
)
def test_each_spelling_gives_its_layout(flags, replicas_tp_ep_groups):
    settings = resolved(flags)
    assert (settings.dp_size, settings.tp_size, settings.ep_size, settings.attn_dp_size) == replicas_tp_ep_groups
    assert resolve_parallel(settings) == settings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp 4 --ep 3", "--ep-size 3 does not divide --tp-size 4. Sizes that do: 1, 2, 4"),
        ("--tp 2 --dp 4 --enable-dp-attention", "--dp-size 4 does not divide --tp-size 2"),
        ("--tp 4 --dp 2 --attn-dp-size 2", "cannot be combined"),
        ("--tp 3 --nnodes 2", "--nnodes 2 does not divide"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("--tp 2 --nnodes 2 --dist-init-addr host", "must be host:port"),
        ("--node-rank 1", "must be less than --nnodes"),
        ("--pp-size 3 --tp 2 --nnodes 2", "--nnodes 2 does not divide --pp-size 3 stages .* do: 1, 3, 6"),
        ("--attn-cp-size 2", "--attn-cp-size 2 does not divide --tp-size 1"),
        ("--tp 8 --attn-dp-size 4 --attn-cp-size 4", "an attention group's 2 ranks. Sizes that do: 1, 2$"),
        ("--tp 8 --attn-cp-size 4 --dcp-size 4", "--dcp-size 4 does not fit .* Sizes that do: 1, 2, 8$"),
        ("--moe-a2a-backend mooncake", "--moe-a2a-backend must be one of none, all_to_all, deepep, not 'mooncake'"),
        ("--tp 2 --enable-eplb", "needs an --ep-size of 2 or more"),
        ("--tp 2 --ep 2 --ep-num-redundant-experts 2", "needs --enable-eplb"),
        ("--tp 4 --ep 4 --enable-eplb --ep-num-redundant-experts 6", "6 must be a multiple of --ep-size 4"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, words):
    with pytest.raises(StartupError, match=words):
        resolved(flags)
