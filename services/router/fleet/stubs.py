"""The gRPC stubs of one member."""

import grpc

from trunkline.common.rpc.detokenizer_pb2_grpc import DetokenizerStub
from trunkline.common.rpc.images_pb2_grpc import PixelsStub
from trunkline.common.rpc.lora_pb2_grpc import LorasStub
from trunkline.common.rpc.member_pb2_grpc import MemberStub
from trunkline.common.rpc.rollouts_pb2_grpc import RolloutsStub
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerStub
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub


class Stubs:
    """All are made while the channel is open, since making one on a closed channel can hang or crash grpcio."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.member = MemberStub(channel)
        self.tokenizer = TokenizerStub(channel)
        self.detokenizer = DetokenizerStub(channel)
        self.worker = WorkerStub(channel)
        self.rollouts = RolloutsStub(channel)
        self.loras = LorasStub(channel)
        self.pixels = PixelsStub(channel)
