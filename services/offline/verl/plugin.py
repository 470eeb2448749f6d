"""Registers `actor_rollout_ref.rollout.name=trunkline` with verl."""

import importlib

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

_ADAPTER = "trunkline.offline.verl.adapter"

_ROLLOUT_REGISTRY["trunkline", "async"] = f"{_ADAPTER}.ServerAdapter"
RolloutReplicaRegistry.register("trunkline", lambda: importlib.import_module(_ADAPTER).EngineReplica)
