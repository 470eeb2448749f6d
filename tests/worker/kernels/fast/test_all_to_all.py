"""The all-to-all kernels without a GPU. tests/worker/parallel runs them in processes that wait for each other."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.kernels import exact_rounding
from tests.support.token_exchange import Ranks, assert_only_routed_rows_move

pytest.importorskip("triton")

COMPILE = """
import torch
from tests.support import hopper, token_exchange
from trunkline.worker.kernels.fast import all_to_all

hopper.pretend_to_have_a_gpu(lambda kernel: print(kernel.name, hopper._needs(kernel)["spilled"],
    kernel.asm["ptx"].count("ld.acquire.sys"), kernel.asm["ptx"].count("setp.lt.and.u64")))
ranks = token_exchange.Ranks(8, 4, 7168, 128, torch.bfloat16, "cpu")
tokens, rank = ranks.tokens(4, 0), ranks.all[3]
for block in (0, 128):
    rank.send(*tokens, 4, 3, block)
    rank.receive(4, 3, block)
    rank.combine(tokens.ids, 4, 3, tokens.x)
"""


@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="tests/gpu has this test for a GPU")
@pytest.mark.parametrize(("count", "block"), [(2, 0), (3, 16), (8, 0)])
def test_only_routed_rows_move(count, block, monkeypatch):
    from trunkline.worker.kernels.fast import all_to_all

    monkeypatch.setattr(all_to_all, "await_peers", lambda *_: None)  # The ranks take turns here.
    ranks = Ranks(count, 9, 48, 16, torch.float32, "cpu")
    for capacity in (9, 5):
        with exact_rounding():
            assert_only_routed_rows_move(ranks, capacity, block, lambda work: [*map(work, range(count))])


@pytest.mark.slow
def test_they_compile_for_hopper_without_spills_and_every_wait_has_a_limit():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True).splitlines()
    kernels = [(name, *map(int, numbers)) for name, *numbers in map(str.split, lines)]
    assert [name for name, *_ in kernels] == ["_send", "_receive", "_combine", "_send", "_receive"]
    for name, spilled, waits, limits in kernels:
        assert spilled == 0 and waits == limits and bool(waits) == (name != "_send")
