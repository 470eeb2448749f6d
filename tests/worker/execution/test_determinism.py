"""What deterministic mode refuses, how its checks catch a kernel that varies, and its logprobs."""

import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.stepping import start
from tests.support.tiered import TieredEngine
from trunkline.cli.preflight import check_worker_flags
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.sampling import deterministic as deterministic_sampling
from trunkline.worker.execution.speculative.runner import DraftingRunner
from trunkline.worker.kernels import registry
from trunkline.worker.kernels.fast.cpu import invariant as invariant_cpu
from trunkline.worker.kernels.ops.attention import DecodeAttention

REFUSED = "--enable-deterministic-inference cannot be promised"
NUDGE = 1 + 2**-20  # Well within what the comparison with a reference allows.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=1)


def start_with_the_flag(folder, **settings):
    return start(folder, **{"enable_deterministic_inference": True, "max_running_requests": 8, **settings})


def nudge_output(monkeypatch, kind, when):
    """Every op that is patched takes its rows first, and its output last."""
    own = kind.__call__

    def call(op, rows, *rest):
        own(op, rows, *rest)
        rest[-1].mul_(NUDGE if when(len(rows)) else 1)

    monkeypatch.setattr(kind, "__call__", call)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_eplb", True),
        ("attn_cp_size", 2),
        ("dcp_size", 2),
        ("moe_a2a_backend", "deepep"),
        ("kernels", '{"linear": "torch"}'),
        ("attention_backend", "triton"),
        ("moe_runner_backend", "torch_native"),
        ("fp8_gemm_backend", "triton"),
    ],
)
def test_flags_that_are_refused(name, value):
    flags = {"redis_url": "redis://fleet", "tp_size": 2, "ep_size": 2, name: value}
    check_worker_flags(Settings(**flags))
    with pytest.raises(StartupError, match=f"{REFUSED} with .*--{name.replace('_', '-')}"):
        check_worker_flags(Settings(enable_deterministic_inference=True, **flags))


def test_no_reference_stands_in_for_a_kernel_that_declines(folder, monkeypatch):
    monkeypatch.setattr(invariant_cpu.CpuInvariantLinear, "unsupported_reason", lambda _: "it declines")
    with pytest.raises(StartupError, match=f"{REFUSED}: .* linear .* it declines"):
        start_with_the_flag(folder)


@pytest.mark.parametrize("kind", [invariant_cpu.CpuInvariantLinear, invariant_cpu.CpuInvariantExperts])
def test_a_product_that_varies_stops_the_start(folder, monkeypatch, kind):
    nudge_output(monkeypatch, kind, lambda rows: rows == 1)
    with pytest.raises(StartupError, match=f"{REFUSED}: .* {kind.name} .* other bits at 1 tokens"):
        start_with_the_flag(folder)


def test_the_next_kernel_stands_in_for_one_with_other_bits(folder, monkeypatch):
    reference = "linear", "torch", "cpu.decode.GemmOp", registry.DETERMINISTIC_CPU
    monkeypatch.setattr(registry, "KERNELS", [reference, *registry.KERNELS])
    assert start_with_the_flag(folder).kernel_choices["linear"] == "invariant"


@pytest.mark.parametrize(
    ("kind", "when", "way"),
    [
        (DecodeAttention, lambda rows: rows > 4, "in batches and chunks"),
        (invariant_cpu.CpuInvariantPrefillAttention, lambda rows: rows < 3, "in batches and chunks"),
        (DecodeAttention, lambda rows: True, "by prefill"),
    ],
)
def test_the_start_up_check_catches_attention_that_varies(folder, monkeypatch, kind, when, way):
    nudge_output(monkeypatch, kind, when)
    with pytest.raises(StartupError, match=f"{REFUSED} on this device: .* other logprobs {way}"):
        start_with_the_flag(folder)


@pytest.mark.parametrize("number", [0, 1, 3])
def test_the_start_up_check_catches_a_draft_position_that_varies(folder, monkeypatch, number):
    verify = DraftingRunner._verify

    def nudged(runner, size, count):
        batch = verify(runner, size, count)
        runner._logits[number * size : (number + 1) * size].mul_(1.001)
        return batch

    start_with_the_flag(folder, speculative_algorithm="NGRAM")
    monkeypatch.setattr(DraftingRunner, "_verify", nudged)
    with pytest.raises(StartupError, match=f"{REFUSED} on this device: .* other logprobs with drafts"):
        start_with_the_flag(folder, speculative_algorithm="NGRAM")


@pytest.mark.parametrize(
    "limits", [{"max_running_requests": 1, "chunked_prefill_size": 1, "page_size": 1}, {"context_length": 2}]
)
def test_the_start_up_check_fits_the_smallest_limits(folder, limits):
    assert start_with_the_flag(folder, **limits).kernel_choices["experts"] == "invariant"


def test_a_worker_with_other_threads_shares_no_kv_cache(folder, tmp_path, monkeypatch):
    """On a CPU, torch's attention has other bits with another number of threads."""

    def identities(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        flags = {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
        rank = TieredEngine(folder, enable_deterministic_inference=True, max_total_tokens=256, **flags).ranks.rank
        return {rank.model.metadata.numerics, rank.page_mover.disk_identity}

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    one = identities(1)
    assert one == identities(1) and one.isdisjoint(identities(2))


def test_logprobs_are_right_and_do_not_depend_on_the_order_of_their_sum():
    torch.manual_seed(0)
    logits, order = torch.randn(8, 151_937) * torch.arange(1, 9)[:, None], torch.randperm(151_937)
    logits[0, 5:] = -torch.inf
    logprobs = deterministic_sampling.log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.double().log_softmax(-1).float())
    assert torch.equal(deterministic_sampling.log_softmax(logits[:, order]), logprobs[:, order])
    shares = deterministic_sampling.summable(torch.rand(8, 151_937, dtype=torch.float64) ** 9)
    assert torch.equal(shares.cumsum(1)[:, -1], shares[:, order].sum(1))


def test_ties_among_the_best_go_to_the_lower_id():
    logprobs = -torch.randint(5, (3, 5000), generator=torch.Generator().manual_seed(0)) / 3
    logprobs[0, 3:] = -torch.inf
    ranked = logprobs.sort(descending=True, stable=True)
    for count in (0, 1, 20):
        values, ids = deterministic_sampling.topk(logprobs, count)
        assert torch.equal(ids, ranked.indices[:, :count]) and torch.equal(values, ranked.values[:, :count])
