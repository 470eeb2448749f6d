"""The cutoffs of the kernel that sorts a shortlist. A wrong cutoff seldom changes the token that a trial draws."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.sampling import FloatParams, IntParams, SampleOp, SamplingTables, logit_cutoff

triton = pytest.importorskip("triton")
sampling = pytest.importorskip("trunkline.worker.kernels.fast.sampling")
CPU, VOCAB = torch.device("cpu"), 8500
SPREAD = RandomInputs(CPU, 0).normal(VOCAB, std=3.0)
FEW_ALLOWED = SPREAD.masked_fill(torch.arange(VOCAB) % 1700 > 0, -torch.inf)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on infinities in masked lanes.


@pytest.fixture
def quick_sort(monkeypatch):
    """The interpreter takes seconds for Triton's sorting network."""
    if not triton.knobs.runtime.interpret:
        pytest.skip("the interpreter is for machines without a GPU")

    def sort(values):
        handle = triton.runtime.interpreter.TensorHandle(np.sort(values.handle.data), values.dtype)
        return triton.language.tensor(handle, values.type)

    monkeypatch.setattr(triton.language, "sort", sort)


@pytest.mark.parametrize(
    ("logits", "top_k", "top_p", "searches"),
    [
        (SPREAD, 5, 1.0, False),
        (SPREAD, 7, 0.8, False),
        (SPREAD.round(), 6, 0.95, False),  # Ties at the k-th place count towards the mass.
        (SPREAD, 0, 0.3, False),
        (FEW_ALLOWED, 20, 0.999, False),
        (SPREAD, 0, 0.95, True),  # The list holds too little of the mass.
        (SPREAD.sort().values, 4, 0.9, True),  # It is too long.
    ],
)
def test_the_cutoff_is_the_references(monkeypatch, quick_sort, logits, top_k, top_p, searches):
    monkeypatch.setattr(sampling, "_NUCLEUS_BLOCKS", triton.language.constexpr(8))
    floats, zero = FloatParams(0.9, top_p), torch.zeros(1, dtype=torch.int32)
    allowed = torch.nn.functional.pad(logits.isfinite(), (0, -VOCAB % 32)).view(1, -1, 32)
    masks = (allowed << torch.arange(32)).sum(-1).int()
    ints = torch.tensor([IntParams(top_k, is_constrained=1)], dtype=torch.int32)
    tables = SamplingTables(torch.tensor([floats]), ints, zero, zero.float(), masks, zero.repeat(2))
    kernel = fast_kernel(SampleOp(dtype=torch.float32, device=CPU, vocab_size=VOCAB), "triton")
    with (
        mock.patch.object(sampling, "_draw_blocks") as draw,
        mock.patch.object(sampling, "_commit"),
        mock.patch.object(sampling, "_radix_select", side_effect=sampling._radix_select) as search,
    ):
        kernel(logits.nan_to_num(neginf=50.0)[None], zero, zero, tables, zero.clone())
    [[best, cutoff]] = draw.__getitem__.return_value.call_args.args[1].tolist()
    assert (best, cutoff) == (logits.max(), logit_cutoff(logits.max() - logits, floats, top_k))
    assert search.called == searches
