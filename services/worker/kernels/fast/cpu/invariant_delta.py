"""The gated delta net on a CPU, with one rule for decodes, drafts and prompts: a token at a time.

The SSM state is rounded to its dtype after every token, so its bits do not depend on where a step ended.
"""

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaNet,
    DeltaPrefill,
    DeltaStates,
    DeltaWeights,
    DraftUpdates,
)

_State = tuple[Tensor, Tensor]  # One sequence's conv state and SSM state.
_Projections = tuple[Tensor, Tensor]  # `qkvz` and `ba`.


class _Recurrence(DeltaNet):
    def _read(self, states: DeltaStates, page: Tensor) -> _State:
        return states.conv_state[page][0], self._ssm_state(states, page)[0]

    def _advanced(self, state: _State, conv_input: Tensor, update: Tensor) -> _State:
        conv_state = torch.cat([state[0][:, 1:], conv_input[:, None]], dim=1)
        return conv_state, self._updated(state[1], update.clone()).to(self.ssm_dtype).float()

    def _token(
        self, state: _State, projections: _Projections, row: int, weights: DeltaWeights, out: Tensor
    ) -> tuple[_State, Tensor, Tensor]:
        """Writes that row of `out`. Returns the next state, and the conv input and the update that lead to it."""
        qkvz, ba = (each[row : row + 1].clone() for each in projections)
        conv_input = self._by_head(qkvz)
        q, k, v = self._convolve(torch.cat([state[0], conv_input], dim=1), weights)
        beta, log_decay = (gate.transpose(0, 1) for gate in self._gates(ba, weights))
        written = self._written(beta, v, k * log_decay.exp() @ state[1])
        update = torch.cat([k, written, log_decay.expand(-1, -1, self.tail)], dim=-1)[:, 0]
        state = self._advanced(state, conv_input[:, 0], update)
        out[row] = self._output((q @ state[1]).transpose(0, 1), v.transpose(0, 1), qkvz, ba, weights)[0]
        return state, conv_input[:, 0], update

    def _run(
        self, projections: _Projections, weights: DeltaWeights, states: DeltaStates, rows: range, page: Tensor,
        out: Tensor,
    ) -> None:  # fmt: skip
        state = self._read(states, page)
        for row in rows:
            state, _, _ = self._token(state, projections, row, weights, out)
        self._write(states, page, *state)


class CpuInvariantDeltaDecode(_Recurrence, DeltaDecode):
    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor
    ) -> None:
        for row, page in enumerate(plan.split(1)):
            self._run((qkvz, ba), weights, states, range(row, row + 1), page, out)


class CpuInvariantDeltaPrefill(_Recurrence, DeltaPrefill):
    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: list[tuple[slice, Tensor]],
        out: Tensor,
    ) -> None:  # fmt: skip
        for rows, page in plan:
            self._run((qkvz, ba), weights, states, range(rows.start, rows.stop), page, out)


class CpuInvariantDeltaDrafts(_Recurrence, DeltaDrafts):
    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor,
        drafts: DraftUpdates,
    ) -> None:  # fmt: skip
        for sequence, page in enumerate(plan.split(1)):
            state, at = self._read(states, page), (sequence, slice(None))
            for number in range(self.steps):
                row = number * len(plan) + sequence
                state, drafts.inputs[*at, number], drafts.updates[*at, number] = self._token(
                    state, (qkvz, ba), row, weights, out
                )

    def commit(self, layers: DeltaStates, plan: Tensor, pending: DraftUpdates, counts: Tensor) -> None:
        for *own, inputs, updates in zip(*layers, *pending, strict=True):
            states = DeltaStates(*own)
            for sequence, (page, count) in enumerate(zip(plan.split(1), counts.tolist(), strict=True)):
                state = self._read(states, page)
                for number in range(count):
                    state = self._advanced(state, inputs[sequence, :, number], updates[sequence, :, number])
                self._write(states, page, *state)
