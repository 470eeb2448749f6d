"""The gRPC service of worker.proto."""

import asyncio
import dataclasses
import json
from collections.abc import AsyncIterator
from typing import NoReturn

import grpc
from msgspec.structs import asdict

from trunkline.common.captures import OWN_FIELDS
from trunkline.common.fleet.lease import new_member_id
from trunkline.common.fleet.prefix_feed import HOST, PrefixFeed
from trunkline.common.grpc_support import Context
from trunkline.common.rpc import (
    images_pb2_grpc,
    lora_pb2_grpc,
    rollouts_pb2_grpc,
    transfer_pb2_grpc,
    worker_pb2,
    worker_pb2_grpc,
)
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import READERS, Settings
from trunkline.worker.engine.messages import Flush, GroupReport, Ready, Report, StepCounters
from trunkline.worker.scheduling.messages import StepOutput
from trunkline.worker.serving.disk_prefixes import publish_disk_prefixes
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.expert_load import ExpertTotals
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import PinTable
from trunkline.worker.serving.kv_transfer.receiver import Receiver
from trunkline.worker.serving.kv_transfer.sender import Sender
from trunkline.worker.serving.lane import WorkerLane
from trunkline.worker.serving.loras import LoraService
from trunkline.worker.serving.pixel_relay import PixelRelay
from trunkline.worker.serving.pixels import PixelService
from trunkline.worker.serving.profiles import ProfileService
from trunkline.worker.serving.rank_process import RankLost
from trunkline.worker.serving.sequence_table import SequenceTable
from trunkline.worker.serving.supervisor import node_ranks
from trunkline.worker.serving.weight_sync.service import RolloutService


class WorkerService(ProfileService):
    def __init__(self, client: EngineClient, model_fingerprint: str = "") -> None:
        super().__init__(client)
        self.worker_id = new_member_id("worker")
        self.prefixes = PrefixFeed(self.worker_id)
        self.pixels = PixelService()
        self.sequences, self.transfer_metrics = SequenceTable(client), TransferMetrics()
        self.loras = LoraService(client, self.sequences)
        self._pins = PinTable(client)
        self._experts = ExpertTotals(client)
        self._rollouts = RolloutService(client, self.sequences, self._pins)
        self._peer_cache_key = self._pins.kv_layout.peer_cache_key(model_fingerprint, client.info.settings)
        # Their subscriptions to the client keep them alive.
        PixelRelay(client, self.pixels)
        Receiver(client, self._pins, self.transfer_metrics, self._peer_cache_key)
        groups = client.settings.attn_dp_size
        self._reports = [
            [GroupReport(StepOutput(), engine.load, StepCounters())] * groups for engine in client.supervisor.engines
        ]
        client.subscribe(Report, self._on_report)

    def register(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server)
        images_pb2_grpc.add_PixelsServicer_to_server(self.pixels, server)
        rollouts_pb2_grpc.add_RolloutsServicer_to_server(self._rollouts, server)
        if self._client.settings.serves_lora:
            lora_pb2_grpc.add_LorasServicer_to_server(self.loras, server)
        if self._client.settings.transfers_kv:
            sender = Sender(
                self.worker_id, self._client, self.sequences, self._pins, self.transfer_metrics, self._peer_cache_key
            )
            transfer_pb2_grpc.add_TransferServicer_to_server(sender, server)

    async def run(self) -> NoReturn:
        listing = None
        if self._client.settings.redis_url and (entries := self._client.info.disk_entries):
            listing = asyncio.create_task(publish_disk_prefixes(self._client, entries, self.prefixes))
        try:
            await self._client.run()
        except RankLost as error:
            self.sequences.fail_lanes(str(error))
            raise
        finally:
            if listing:
                listing.cancel()

    def _on_report(self, replica: int, report: Report) -> None:
        self._reports[replica] = report.groups
        for group in report.groups if self._client.settings.redis_url else ():
            if changes := group.output.prefixes:
                self.prefixes.note(changes.added, changes.removed)
                self.prefixes.note(changes.host_added, changes.host_removed, HOST)

    async def Lane(self, inputs: AsyncIterator[worker_pb2.WorkerInput], context: Context) -> None:
        lane = self.sequences.open_lane()
        reading = asyncio.create_task(self._read(inputs, lane))
        try:
            while (message := await lane.next_message()) is not None:
                await context.write(message)
            if lane.ending:
                await context.abort(*lane.ending)
        finally:
            reading.cancel()
            self.sequences.close_lane(lane)

    async def _read(self, inputs: AsyncIterator[worker_pb2.WorkerInput], lane: WorkerLane) -> None:
        try:
            async for message in inputs:
                if lane.ending:
                    break
                await self.sequences.accept(lane, message)
        except Exception as error:
            lane.end(grpc.StatusCode.INTERNAL, f"Cannot read the lane: {error}")
            raise
        lane.end_input()

    async def Describe(
        self, request: worker_pb2.DescribeWorkerRequest, context: Context
    ) -> worker_pb2.WorkerDescription:
        engine, description = self._client.info, self.summary()
        description.settings_json = _settings_json(engine.settings)
        description.kernels.update(engine.kernels)
        description.device_name = engine.metadata.device_name
        return description

    async def GetExpertLoad(self, request: worker_pb2.GetExpertLoadRequest, context: Context) -> worker_pb2.ExpertLoad:
        return self._experts.describe()

    def lease(self) -> Lease:
        transfers = self.transfer_metrics.state if self._client.settings.transfers_kv else None
        return Lease(worker=self.summary(), transfers=transfers)

    def summary(self) -> worker_pb2.WorkerDescription:
        """The part of the description that goes in the lease."""
        engine, replicas = self._client.info, self._client.supervisor.engines
        metadata = engine.metadata
        model = worker_pb2.ModelDescription(
            model_type=metadata.model_type,
            architectures=metadata.architectures,
            vocab_size=metadata.vocab_size,
            max_sequence_length=engine.layout.max_sequence_length,
            eos_token_ids=metadata.eos_token_ids,
            sampling_defaults=metadata.sampling_defaults,
            weight_version=self._rollouts.version,
            page_size=engine.settings.page_size,
        )
        if images := metadata.images:
            model.image_input.token_id, model.image_input.token_side = images.token_id, images.token_side
        for name, spec in metadata.captures.items():
            shape = (
                getattr(model, f"{name}_row_shape") if name in OWN_FIELDS else model.captures.add(name=name).row_shape
            )
            shape.extend(spec.shape)
        return worker_pb2.WorkerDescription(
            worker_id=self.worker_id,
            model=model,
            engines=[
                _engine_state(replicas[i], report) for i, reports in enumerate(self._reports) for report in reports
            ],
            max_queued=engine.settings.max_queued_requests,
            rollout=self._rollouts.describe(),
            loras=self.loras.describe(),
            peer_cache_key=self._peer_cache_key,
            expert_balance=self._experts.balance(),
            moved_experts=self._experts.moved_experts,
            disaggregation_mode=engine.settings.disaggregation_mode if engine.settings.is_disaggregated else "",
        )

    async def FlushCache(self, request: worker_pb2.FlushCacheRequest, context: Context) -> worker_pb2.FlushCacheReply:
        if request.timeout_seconds > 0 and not self._rollouts.is_paused:
            await self.sequences.wait_until_empty(request.timeout_seconds)
        return worker_pb2.FlushCacheReply(flushed=not (await self._client.call(Flush())).error)


def _engine_state(engine: Ready, report: GroupReport) -> worker_pb2.EngineState:
    return worker_pb2.EngineState(
        pools=[worker_pb2.PoolState(**asdict(pool)) for pool in report.load.pools],
        host_pools=[worker_pb2.PoolState(**asdict(pool)) for pool in report.load.host_pools],
        running=report.load.running,
        waiting=report.load.waiting,
        max_running=engine.layout.max_running,
        token_capacity=engine.layout.token_capacity,
        weight_bytes=engine.metadata.weight_bytes,
        cache_bytes=engine.layout.device_bytes,
        preemptions=report.load.preemptions,
        **asdict(report.totals),
    )


def _settings_json(settings: Settings) -> str:
    ours = (field for field in dataclasses.fields(settings) if "worker" in READERS[field.name])
    shown = (field for field in ours if not field.metadata["option"].secret)
    return json.dumps({field.name: getattr(settings, field.name) for field in shown} | {"ranks": _ranks(settings)})


def _ranks(settings: Settings) -> list[dict[str, int]]:
    return [
        {
            "replica": replica,
            "rank": rank_info.rank,
            "stage": rank_info.stage,
            "node": node,
            "attention_group": rank_info.attention_group,
            "expert_group": rank_info.rank // rank_info.layout.expert_tp,
        }
        for replica in range(settings.dp_size)
        for node in range(settings.nnodes)
        for rank_info in node_ranks(settings, replica, node)
    ]
