"""Keeps each slot's sampling parameters and penalty counts on the device."""

import struct

import numpy as np
import torch
import xxhash
from torch import Tensor

from trunkline.worker.execution.sampling.processed_logits import processed_logits
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops import sampling
from trunkline.worker.kernels.ops.sampling import FloatParams, IntParams, SampleOp, SamplingTables
from trunkline.worker.step import NewSequence, SamplingParams, TokenMasks

_TINY = 1e-30  # Keeps a positive parameter positive in float32.


class Sampler:
    def __init__(self, op: SampleOp, slots: int) -> None:
        self._op = op
        self._tables = SamplingTables(
            floats=torch.tensor([FloatParams()] * slots, device=op.device),
            ints=torch.tensor([IntParams()] * slots, dtype=torch.int32, device=op.device),
            flags=torch.empty(slots, op.vocab_size, dtype=torch.int32, device=op.device),
            bias=torch.empty(slots, op.vocab_size, dtype=torch.float32, device=op.device),
            masks=torch.empty(slots, -(-op.vocab_size // 32), dtype=torch.int32, device=op.device),
            next_input=torch.zeros(slots, 2, dtype=torch.int32, device=op.device),
        )

    @property
    def next_input(self) -> Tensor:
        return self._tables.next_input

    def admit(self, admissions: list[NewSequence]) -> None:
        if not admissions:
            return
        device = self._op.device
        slots = upload([admission.slot for admission in admissions], torch.int64, device)
        floats = [_float_params(admission.sampling) for admission in admissions]
        ints = [_int_params(admission, self._op.vocab_size) for admission in admissions]
        self._tables.floats.index_copy_(0, slots, upload(floats, torch.float32, device))
        self._tables.ints.index_copy_(0, slots, upload(ints, torch.int32, device))
        for admission, settings in zip(admissions, ints, strict=True):
            if settings.has_penalties:
                self._write_penalties(admission)

    def write_masks(self, masks: TokenMasks) -> None:
        words = np.frombuffer(masks.words, np.int32).reshape(len(masks.slots), -1).copy()
        device = self._op.device
        self._tables.masks.index_copy_(0, upload(masks.slots, torch.int64, device), upload(words, torch.int32, device))

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, out: Tensor) -> None:
        self._op(logits, slots, positions, self._tables, out)

    def process_logits(self, logits: Tensor, tokens: Tensor, slots_by_row: dict[int, int], deterministic: bool) -> None:
        """Turns those rows into the logits that their slots' latest tokens were sampled from."""
        rows, slots = upload([[*slots_by_row], [*slots_by_row.values()]], torch.int64, self._op.device)
        logits[rows] = processed_logits(logits[rows], slots, tokens[rows], self._tables, deterministic)

    def _write_penalties(self, admission: NewSequence) -> None:
        size, settings = self._op.vocab_size, admission.sampling
        ids = np.asarray(admission.token_ids)
        flags = np.bincount(ids[admission.prompt_length :], minlength=size) * sampling.COUNT_UNIT
        flags[ids[: admission.prompt_length]] |= sampling.IN_PROMPT
        flags[[token for token in settings.stop_token_ids if token < size]] |= sampling.IS_STOP
        bias = np.zeros(size)
        bias[[*settings.logit_bias]] = [*settings.logit_bias.values()]
        bias = bias.clip(-sampling.LOGIT_LIMIT, sampling.LOGIT_LIMIT)
        self._tables.flags[admission.slot] = upload(flags, torch.int32, self._op.device)
        self._tables.bias[admission.slot] = upload(bias, torch.float32, self._op.device)


def _float_params(settings: SamplingParams) -> FloatParams:
    greedy = settings.temperature == 0 or settings.top_k == 1
    return FloatParams(*(getattr(settings, name) for name in FloatParams._fields))._replace(
        temperature=0.0 if greedy else min(max(settings.temperature, _TINY), 1 / _TINY),
        top_p=max(settings.top_p, _TINY),
        repetition_penalty=max(settings.repetition_penalty, _TINY),
    )


def _int_params(admission: NewSequence, vocab_size: int) -> IntParams:
    settings = admission.sampling
    key = xxhash.xxh3_64_digest(struct.pack("<QQ", settings.seed, settings.sample_index))
    key_low, key_high = struct.unpack("<ii", key)
    penalised = settings.frequency_penalty or settings.presence_penalty or settings.repetition_penalty != 1
    return IntParams(
        top_k=settings.top_k if settings.top_k < vocab_size else 0,
        key_low=key_low,
        key_high=key_high,
        first_stop_position=min(admission.prompt_length + settings.min_new_tokens, 2**31 - 1),
        has_penalties=bool(penalised or settings.logit_bias or settings.min_new_tokens),
        is_constrained=settings.constrained,
    )
