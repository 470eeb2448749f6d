"""What FlashInfer documents its Blackwell entry points to compute, in plain torch. Activations are not rounded to FP4.

The layouts are written as FlashInfer's index formulas. Where it is installed, tests hold them to its own helpers.
"""

import torch
from torch.nn.functional import silu

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def shuffled_place(rows):
    row = torch.arange(rows)
    return row // 32 * 32 + row % 4 * 8 + row % 32 // 4


def swizzled_place(rows, columns):
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    return row // 128 * 128 * columns + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _fp8(values, scales, rows=128):
    assert values.dtype == E4M3 and values.is_contiguous()
    return values.float() * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)


def _fp4(values, scales):
    assert values.is_contiguous() and scales.is_contiguous()
    values, scales = values.view(torch.uint8).long(), scales.view(E4M3).float()
    scales = scales.flatten(1)[:, swizzled_place(*scales.shape[1:])]
    return _E2M1[torch.stack([values % 16, values // 16], -1).flatten(2)] * scales.repeat_interleave(16, -1)


def _mix(x, ids, weights, up, gate, down, output):
    assert ids.dtype == torch.int32
    hidden = torch.einsum("th,ewh->etw", x, up) * silu(torch.einsum("th,ewh->etw", x, gate))
    shares = ((ids == torch.arange(len(up))[:, None, None]) * weights).sum(-1)
    output.copy_(torch.einsum("et,etw,ehw->th", shares, hidden, down))


def _times(stack, factors):
    return stack * factors.reshape(-1, 1, 1)


def fp4_quantize(x, global_scale, *, is_sf_swizzled_layout):
    assert global_scale.shape == (1,) and not is_sf_swizzled_layout
    return x.float() * global_scale, torch.ones(len(x), x.shape[1] // 16).to(E4M3).view(torch.uint8)


def gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, *, out, backend):
    assert backend == "trtllm" and a_scale.T.is_contiguous() and b_scale.T.is_contiguous()
    out.copy_(_fp8(a, a_scale, 1) @ _fp8(b, b_scale.T).T)


def trtllm_fp8_block_scale_routed_moe(*, topk_ids, hidden_states, hidden_states_scale, output, **given):
    assert hidden_states_scale.is_contiguous()
    first, second = (_fp8(given[f"gemm{n}_weights"], given[f"gemm{n}_weights_scale"]) for n in (1, 2))
    x, (ids, weights) = _fp8(hidden_states, hidden_states_scale.T, 1), topk_ids
    _mix(x, ids - given["local_expert_offset"], weights, *first.chunk(2, 1), second, output)


def trtllm_fp4_block_scale_routed_moe(*, topk_ids, hidden_states, output, **given):
    stacks = (_fp4(given[f"gemm{n}_weights"], given[f"gemm{n}_weights_scale"]) for n in (1, 2))
    first, second = (stack[:, shuffled_place(stack.shape[1])] for stack in stacks)
    up = _times(first[:, 0::2], given["output1_scale_scalar"])
    gate = _times(first[:, 1::2], given["output1_scale_gate_scalar"])
    down, (ids, weights) = _times(second, given["output2_scale_scalar"]), topk_ids
    _mix(hidden_states, ids - given["local_expert_offset"], weights, up, gate, down, output)


def cutlass_fused_moe(x, ids, weights, first, second, dtype, scales, *, ep_size, output, **given):
    assert ids.min() >= 0 and ids.max() < ep_size * len(first)
    if given["use_deepseek_fp8_block_scale"]:
        first, second = map(_fp8, (first, second), scales)
    else:
        assert (first.dtype, scales[1].dtype, scales[0].dim()) == (torch.int64, torch.int32, 0)
        first = _times(_fp4(first, scales[1]), scales[0] * scales[2])
        second = _times(_fp4(second, scales[4]), scales[3] * scales[5])
    _mix(x.float(), ids, weights, *first.chunk(2, 1), second, output)


def trtllm_batch_context_with_kv_cache(*, query, kv_cache, block_tables, seq_lens, cum_seq_lens_q, out, **given):
    assert given["kv_layout"] == "NHD" and query.dtype == kv_cache[0].dtype
    for pages, length, first, end in zip(block_tables, seq_lens, cum_seq_lens_q, cum_seq_lens_q[1:], strict=False):
        group = query.shape[1] // kv_cache[0].shape[2]
        keys, values = (part[pages].float().flatten(0, 1)[:length].repeat_interleave(group, 1) for part in kv_cache)
        behind = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
        hidden = (behind < 0) | (behind > given["window_left"]) & (given["window_left"] >= 0)
        terms = (torch.einsum("qhd,khd->hqk", query[first:end].float(), keys) * given["bmm1_scale"]).exp() * ~hidden
        mass = terms.sum(-1, keepdim=True) + (0 if given["sinks"] is None else given["sinks"].exp()[:, None, None])
        out[first:end] = torch.einsum("hqk,khd->qhd", terms / mass, values) * given["bmm2_scale"]


def trtllm_batch_decode_with_kv_cache(*, query, max_seq_len, **given):
    assert given["seq_lens"].max() <= max_seq_len
    trtllm_batch_context_with_kv_cache(query=query, cum_seq_lens_q=range(len(query) + 1), **given)
