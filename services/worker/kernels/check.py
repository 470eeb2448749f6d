"""The start-up check: comparing a fast kernel with its reference."""

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs

# Both sides round, so they may differ by a few units in the last place. Float32 sums also differ by their order.
_ROUNDING_UNITS = 3
_MIN_TOLERANCE = 1e-4
_ONE_SIDED_UNITS = 0.75  # For FP8 and FP4, to which only the kernel rounds.
# Where both sides store FP8, their small differences move about 2% of the values to the next code. A wrong scale or
# rounding mode moves far more.
_MAX_FLIPPED = 1 / 16


def trial_sizes(max_tokens: int) -> list[int]:
    """Token counts from 1 to `max_tokens`. They are uneven, and close enough together to reach every tile size."""
    sizes = [1]
    while sizes[-1] < max_tokens:
        sizes.append(min(sizes[-1] * 3 // 2 + 1, max_tokens))
    return sizes


def sizes_to_check(kernel: Op, max_tokens: int) -> list[int]:
    return sorted({*trial_sizes(max_tokens), *(each for each in kernel.extra_trials() if each <= max_tokens)})


def tolerance(dtype: torch.dtype) -> float:
    units = _ROUNDING_UNITS if dtype.itemsize > 1 else _ONE_SIDED_UNITS
    eps = 0.5 if dtype == torch.float4_e2m1fn_x2 else torch.finfo(dtype).eps  # torch has no finfo for four bits.
    return max(units * eps, _MIN_TOLERANCE)


def disagreement(kernel: Op, reference: Op, sizes: list[int]) -> str | None:
    allowed = tolerance(kernel.rounds_to)
    for tokens in reversed(sizes):  # Smaller trials then reuse memory.
        actual, expected = (op.trial(tokens, RandomInputs(op.device, seed=tokens)) for op in (kernel, reference))
        for got, wanted in zip(actual, expected, strict=True):
            if not wanted.is_floating_point():
                if not torch.equal(got, wanted):
                    return f"{int((got != wanted).sum())} values differ from the reference at {tokens} tokens"
                continue
            if wanted.dtype == torch.float8_e4m3fn:
                flipped = _are_adjacent_codes(got, wanted)
                if (share := flipped.float().mean().item()) > _MAX_FLIPPED:
                    return f"{share:.0%} of the FP8 values are one code off at {tokens} tokens"
                got = torch.where(flipped, wanted.float(), got.float())
            if not (error := worst_row_error(got, wanted)) <= allowed:
                return f"a row is off by {error:.3g} at {tokens} tokens, and {allowed:.3g} is allowed"
    return None


def _are_adjacent_codes(got: Tensor, wanted: Tensor) -> Tensor:
    """One step between FP8 codes is up to an eighth of the value, which would hide real faults in a row's error."""
    steps = got.view(torch.uint8).short() - wanted.view(torch.uint8).short()
    return (steps.abs() == 1) & ~got.float().isnan()


def worst_row_error(got: Tensor, wanted: Tensor) -> float:
    """The largest relative error of any row. An average over a large batch would hide one wrong token."""
    got, wanted = got.float(), wanted.float()
    sizes = wanted.norm(dim=-1)
    return ((got - wanted).norm(dim=-1) / sizes.clamp(min=sizes.mean() / 4 + 1e-20)).max().item()
