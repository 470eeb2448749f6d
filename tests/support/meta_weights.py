"""Builds a model without memory, to see what it would read."""

import dataclasses

import torch

from trunkline.common.models.config import read_config
from trunkline.common.models.families import read_spec
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layers.builder import Builder, Limits
from trunkline.worker.layout import RankInfo
from trunkline.worker.models.decoder import build_model
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.sharding import Sharding
from trunkline.worker.quantization.registry import read_quantization

_LEAST = Limits(context_length=16, page_tokens=16, sequences=1, step_tokens=1, expert_tokens=1, logit_rows=1)


def meta_weights(folder, seat=None, quantization=None, *, kernels=None, weights=None, **limits):
    """It declares into `weights` instead, if they are given."""
    config, cpu, sharding = read_config(folder, {}), torch.device("cpu"), Sharding(seat or RankInfo())
    builder = Builder(
        read_spec(config),
        weights or Weights(None, torch.bfloat16, torch.device("meta")),
        read_quantization(folder, config, quantization),
        KernelTable({}, CrashGuard()) if kernels is None else kernels,
        sharding,
        Communicator(RankInfo(), cpu, 1),
        dataclasses.replace(_LEAST, **limits),
        torch.bfloat16,
        cpu,
    )
    build_model(builder)
    sharding.verify()
    return builder.weights
