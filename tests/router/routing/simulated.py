"""A router's real balancer and index, over workers that are no more than a lease and a feed of prefixes."""

from trunkline.common.fleet.lease import new_member_id
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.grpc_support import open_channel
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.token_ids import pack_ids
from trunkline.router.fleet.members import Member, MemberRegistry
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.peer_choice import choose_peer
from trunkline.router.routing.prefix_index import PrefixIndex

PAGE_SIZE = 16


def pages_of(ids, images=()):
    return page_hashes(root_hash(""), pack_ids(ids), PAGE_SIZE, images)


class SimulatedFleet:
    def __init__(self, redis, workers, method, pools=1, models=1):
        engine = {"token_capacity": 2**16, "pools": [{"page_tokens": PAGE_SIZE}] * pools}
        description = {"model": {"page_size": PAGE_SIZE}, "engines": [engine], "peer_cache_key": "key"}
        leases = [
            Lease(id=new_member_id("worker"), worker=description, model_fingerprint=str(number % models))
            for number in range(workers)
        ]
        self.redis = redis
        unused_channel = open_channel("127.0.0.1:1")
        self.workers = [Member(lease, unused_channel, lambda: None) for lease in leases]
        for worker in self.workers:
            worker.is_reachable = True
        self.feeds = {worker: PrefixFeed(worker.id) for worker in self.workers}
        self.index = PrefixIndex()
        self.index.set_workers(self.workers)
        self.balancer = Balancer(method, self.index)

    async def publish(self):
        for feed in self.feeds.values():
            await feed.publish(self.redis)

    async def settle(self):
        await self.publish()
        self.index.set_workers(self.workers)
        await self.index.read(self.redis)

    def list_routers(self, *leases):
        """What one listing does to the workers' load, where it finds these other routers."""
        registry = MemberRegistry(None, lambda: None)
        registry.members = {worker.id: worker for worker in self.workers}
        registry._update_load(list(leases))

    def hits(self, ids, salt=""):
        return self.index.of(self.workers[0]).match(pack_ids(ids), salt).tokens

    def peer(self, worker, ids, salt=""):
        peer = choose_peer(worker, self.index, pack_ids(ids), salt)
        return peer and (peer.worker_id, peer.tokens)

    def choose(self, ids, images=()):
        return self.balancer.choose(self.workers, pack_ids(ids), "", images)
