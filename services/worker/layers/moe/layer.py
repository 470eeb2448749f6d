"""A mixture-of-experts (MoE) layer."""

from collections.abc import Callable

from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.moe import Activation, Experts
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import DUMMY_OUTPUT_SCALE
from trunkline.worker.layers.moe.expert_map import ExpertMap
from trunkline.worker.layers.moe.lora import ExpertLora, has_expert_lora
from trunkline.worker.layers.moe.routers import GroupedTopKRouter, SoftmaxRouter
from trunkline.worker.layers.moe.shared_expert import SharedExpert
from trunkline.worker.layers.moe.weights import ExpertStacks, ExpertStorage, expert_format
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.parallel.all_to_all.base import Routing, RunExperts
from trunkline.worker.parallel.communicator import Partial
from trunkline.worker.quantization.fp8 import E4M3
from trunkline.worker.quantization.unquantized import PLAIN

# The most tokens in a call that has a row for each of their experts, since the kernels' offsets have 32 bits.
UNSUMMED_TOKENS = 16_384


class MixtureOfExperts:
    def __init__(
        self,
        builder: Builder,
        spec: MoeSpec,
        layer: int,
        router: SoftmaxRouter | GroupedTopKRouter,
        storage: ExpertStorage,
        shared: SharedExpert | None = None,
    ) -> None:
        self.spec, self.layer = spec, layer
        self.placement = builder.communicator.expert_placement
        self._router, self._shared, self._communicator = router, shared, builder.communicator
        weights, hidden, bias = (
            builder.weights,
            Shard.whole(spec.latent_dim or builder.spec.hidden_size),
            storage.has_bias,
        )
        activation = Activation(spec.swiglu_limit, spec.swiglu_alpha, spec.up_offset, spec.activation)
        format = expert_format(builder, storage)
        local = builder.sharding.experts(spec.experts)
        # Ranks that rebalance make as many exchanges as their shards need, so those must be equal.
        dim = builder.sharding.expert_dim(
            spec.dim,
            is_quantized=format.kind != PLAIN,
            multiple=format.input_multiple,
            is_even=builder.limits.rebalances,
        )
        format = format.sharded([dim.start, dim.size], [hidden, dim])
        self._slots = slots = builder.sharding.experts(spec.experts + builder.limits.redundant_experts)
        first_loader = len(weights.loaders)
        gate_up = format.declare(weights, slots.size, activation.parts * dim.size, hidden.size, has_bias=bias)
        down = format.declare(weights, slots.size, hidden.size, dim.size, has_bias=bias, dummy_scale=DUMMY_OUTPUT_SCALE)
        own_up, own_down = (matrix.map(lambda tensor: tensor[: local.size]) for matrix in (gate_up, down))
        storage.read(weights, ExpertStacks(format, local, dim, hidden, own_up, own_down, activation.parts == 2))
        top_k, tokens = spec.top_k, builder.limits.expert_tokens
        if spec.output_eps:  # With a norm on each output, the kernel must not sum them.
            top_k, tokens = 1, top_k * min(tokens, UNSUMMED_TOKENS)
        self._experts = builder.op(
            Experts,
            experts=slots.total,
            local_experts=slots.size,
            top_k=top_k,
            hidden=hidden.size,
            intermediate=dim.size,
            activation=activation,
            format=format,
            has_bias=bias,
            max_tokens=tokens,
        )
        builder.expert_bytes.append(sum(each.nbytes for each in (*gate_up, *down) if each is not None))
        self._packing = weights.packed(first_loader, self._experts.repack, gate_up, down)
        takes_fp8 = format.activation_dtype == E4M3 and builder.limits.converts_fp8 and hidden.size % format.block == 0
        routing = Routing(slots.total, spec.top_k, format.block * takes_fp8, spec.latent_dim or 0, spec.hashed)
        self._routing = self._communicator.declare_routing(routing)
        self._lora = None
        if not spec.output_eps and has_expert_lora(builder, storage, hidden.total, dim.total):
            self._lora = ExpertLora(builder, self._experts, storage, local, dim, routing)
        self.expert_map = None
        if builder.limits.rebalances:
            self.expert_map = ExpertMap(builder, spec, slots.size, self._packing)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        if not (shared := self._shared):
            return self._dispatch(x, batch)(self._run)
        own = self._communicator.own_rows(x, self.placement)
        if self._communicator.dispatches:
            combine = self._dispatch(x, batch)
            shared_output = shared.forward(own)  # While the tokens travel.
            output = combine(self._run)
        else:
            output, shared_output = side_by_side(
                x, lambda: self._dispatch(x, batch)(self._run), lambda: shared.forward(own)
            )
        output = self._communicator.for_shared_expert(output)
        shared.add(own, shared_output, self._communicator.own_rows(*output))
        return output

    def _dispatch(self, x: Tensor, batch: Batch) -> Callable[[RunExperts], Partial]:
        ids = batch.routes[self.layer]
        return self._send(x, ids, self._router(x, batch, ids))

    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[RunExperts], Partial]:
        slots = self.expert_map(ids) if self.expert_map else ids  # `ids` are what requests see, so they stay.
        routing = self._routing
        if self._lora and self._lora.is_active:
            routing, slots = self._lora.to_dispatch(routing, slots)
        return self._communicator.dispatch(routing, x, slots, weights)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        gate_up, down = self._packing.packed
        if self._lora and self._lora.is_active:
            self._lora.run(x, ids, weights, gate_up, down, out)
        else:
            self._experts(x, ids, weights, self._slots.start, gate_up, down, out)
