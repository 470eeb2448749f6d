"""An expert that every token visits."""

import torch
from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.dense import GatedAdd
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import MLP_MODULES, Mlp, declare_lora
from trunkline.worker.layers.lora import LoraScope


class SharedExpert:
    def __init__(self, builder: Builder, spec: MoeSpec, name: str, modules: tuple[str, str, str] = MLP_MODULES) -> None:
        assert spec.shared
        self.forward, self._gate = Mlp(builder, spec.shared, name, modules).unreduced, None
        if spec.shared_gate:  # The output is weighted by a sigmoid of the token.
            hidden = builder.hidden
            self._gate = builder.weights.declare(hidden.size, dummy=Dummy(std=hidden.size**-0.5))
            builder.weights.read_into(self._gate, f"{name}_gate.weight", Shard.whole(1), hidden)
            self._gated_add = builder.op(GatedAdd, dim=hidden.size)
            # An update to the gate takes several launches, which the wider scope spares most adapters.
            outputs, self._lora = [(f"{name}_gate", Shard.whole(1))], builder.lora
            self._gate_lora = declare_lora(builder, hidden, outputs, LoraScope.EXPERTS, out_dtype=torch.float32)

    def add(self, x: Tensor, output: Tensor, routed: Tensor) -> None:
        """Adds what `forward` returned to the routed experts' partial sum, in place."""
        if self._gate is None:
            routed += output
        elif (lora := self._gate_lora) and self._lora.scope is LoraScope.EXPERTS:
            logits = x.float() @ self._gate.float()[:, None]
            lora.op(x, self._lora.plans[LoraScope.DENSE], lora.weights, logits)
            routed.addcmul_(logits.sigmoid_(), output)
        else:
            self._gated_add(x, self._gate, output, routed)
