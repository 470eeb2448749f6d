"""Builds a model without memory, to see what it would read."""

import dataclasses

import torch

from trunkline.worker.checkpoints.config import read_config
from trunkline.worker.checkpoints.quantization import read_quantization
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.kernels.table import CrashGuard, KernelTable
from trunkline.worker.layers.builder import Builder, Limits
from trunkline.worker.layout import RankInfo
from trunkline.worker.models.families import family_of
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.parallel.sharding import Sharding

_LEAST = Limits(context_length=16, page_tokens=16, sequences=1, step_tokens=1, expert_tokens=1, logit_rows=1)


def outline(folder, seat=None, quantization=None, *, kernels=None, **limits):
    config, cpu, shares = read_config(folder, {}), torch.device("cpu"), Sharding(seat or RankInfo())
    builder = Builder(
        Weights(None, torch.bfloat16, torch.device("meta")),
        read_quantization(folder, config, quantization),
        KernelTable({}, CrashGuard()) if kernels is None else kernels,
        shares,
        Communicator(RankInfo(), cpu, 1),
        dataclasses.replace(_LEAST, **limits),
        torch.bfloat16,
        cpu,
    )
    family_of(config)(builder, config)
    shares.verify()
    return builder.weights
