"""Decides whether a checkpoint's MTP head drafts, where no flag says so. It never stops a start."""

import dataclasses
import json
import logging
from typing import NamedTuple

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.models.config import read_config
from trunkline.common.models.families import read_spec
from trunkline.common.models.report import RankSize
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import AUTO, without_drafts
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.execution.graphs import gc_paused
from trunkline.worker.execution.memory import device_memory
from trunkline.worker.execution.resolve import pick_device, ranks_sharing_memory, traits_of
from trunkline.worker.inspection.sizes import Sizer
from trunkline.worker.inspection.tensors import misfits
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.parallel.group import all_ranks_agree

log = logging.getLogger(__name__)


class DefaultDrafts(NamedTuple):
    sizer: Sizer | None = None  # With the head, if it can be loaded under these flags. It may still lack room.
    obstacle: str | None = None  # Why a head that is there does not draft in this layout.

    def resized(self, plain: RankSize, all_to_all: bool = False) -> RankSize:
        """The size of the same layout with the head, if it drafts there."""
        if not self.sizer:
            return plain
        layout = ParallelLayout(plain.tp, plain.ep, plain.attn_dp, all_to_all, plain.pp, plain.attn_cp, plain.dcp)
        size = self.sizer.size(layout)
        return plain if size.shortage else size


def default_drafts(plain: Sizer, layout: ParallelLayout) -> DefaultDrafts:
    """`plain` has the settings without drafts. Dummy weights have no head worth running."""
    if not (plain.stored and plain.spec.mtp_layers):
        return DefaultDrafts()
    sizer = dataclasses.replace(plain, settings=dataclasses.replace(plain.settings, speculative_algorithm=AUTO))
    try:
        # The last layer and the head, since a whole model's shard loaders take seconds to make.
        count = len(plain.spec.layers)
        _, builder, model = sizer.build(layout, with_loaders=True, layers=range(count - 1, count))
        if not model.draft_head:
            return DefaultDrafts()
        if sizer.settings.enable_deterministic_inference:
            raise StartupError("--enable-deterministic-inference drafts only if --speculative-algorithm asks for it")
        builder.sharding.verify()
        for fault in misfits(builder.weights, plain.stored, only=builder.weights.draft_names.__contains__):
            raise StartupError(fault)
        return DefaultDrafts(sizer, sizer.size(layout).shortage)
    except StartupError as error:
        return DefaultDrafts(obstacle=str(error))


def with_default_drafts(settings: Settings, rank_info: RankInfo) -> Settings:
    """The settings that a rank starts with. Every rank of a replica must call it."""
    if not settings.drafts_are_optional:
        return settings
    folder = locate(settings.model_path, settings.revision, weights=not (is_dummy := settings.load_format == "dummy"))
    if is_dummy or not read_spec(read_config(folder, json.loads(settings.json_model_override_args))).mtp_layers:
        return without_drafts(settings)
    device = pick_device(settings, rank_info)
    room = device_memory(device, ranks_sharing_memory(settings, device))
    plain = Sizer.of(settings, folder, list_tensors(folder), traits_of(device), room)
    with gc_paused():
        sizer, obstacle = default_drafts(plain, rank_info.layout)
    is_first = rank_info.world_rank == rank_info.gpu == 0
    if all_ranks_agree(bool(sizer and not obstacle)) and sizer:
        if is_first:
            log.info("Drafting with the checkpoint's MTP head; --speculative-algorithm NONE turns that off")
        return sizer.settings
    if (sizer or obstacle) and is_first:
        log.warning("The checkpoint's MTP head is not used: %s", obstacle or "another rank has no room for it")
    return plain.settings
