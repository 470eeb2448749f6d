"""A worker with no model, for measuring and testing what stands in front of workers. It takes a worker's flags.

Each step gives every sequence a token. Prompts that start with POISON kill it, and those that start with HOLD make no
progress until they are aborted. With --image-token-id, a sequence starts once the worker has its images' pixels.
"""

import argparse
import asyncio
import itertools
import os
import signal

import uvloop

from trunkline.common import logs
from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import join_address
from trunkline.common.rpc import worker_pb2 as pb
from trunkline.common.rpc.images_pb2_grpc import add_PixelsServicer_to_server
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.worker.serving.pixels import PixelService

POISON, HOLD = 13, 14


def token_at(position, vocab_size, weights=0):
    return 20 + (position * 7919 + weights) % (vocab_size - 20)


class StandInWorker(WorkerServicer):
    def __init__(self, settings, vocab_size, step_seconds, ranks, weights=0):
        self.id = new_member_id("worker")
        self._settings = settings
        self._vocab_size = vocab_size
        self._step_seconds = step_seconds / ranks
        self._ranks = ranks
        self._weights = weights
        self._lanes = []
        self._steps = 0
        self.image_input = None
        self.pixels = PixelService()
        self._seen = set()

    def running(self):
        return sum(map(len, self._lanes))

    def description(self):
        longest = self._settings.context_length or 2**20
        model = pb.ModelDescription(vocab_size=self._vocab_size, max_sequence_length=longest, page_size=16)
        model.MergeFrom(pb.ModelDescription(image_input=self.image_input))
        model.weight_version = self._settings.weight_version
        engine = pb.EngineState(
            running=self.running(),
            max_running=self._settings.max_running_requests or 1024,
            token_capacity=2**20,
            steps=self._steps,
        )
        queued = self._settings.max_queued_requests
        return pb.WorkerDescription(worker_id=self.id, model=model, engines=[engine], max_queued=queued)

    async def Describe(self, request, context):
        return self.description()

    async def GetExpertLoad(self, request, context):
        return pb.ExpertLoad()

    async def Lane(self, inputs, context):
        sequences = {}  # By handle: [length, final length, whether it moves].
        arrivals, aborts, has_work = [], [], asyncio.Event()
        fetches = set()
        self._lanes.append(sequences)
        # Each lane has its own. Two that alternate on one would each see the same rank for ever.
        turns = itertools.cycle(range(self._ranks))

        async def read():
            async for message in inputs:
                for each in message.submit:
                    if each.prompt_ids.startswith(pack_ids([POISON])):
                        os.kill(os.getpid(), signal.SIGKILL)
                    length, moves = len(each.prompt_ids) // ID_BYTES, not each.prompt_ids.startswith(pack_ids([HOLD]))
                    known = length + len(each.output_ids) // ID_BYTES
                    sequences[each.handle] = [known, length + each.sampling.max_new_tokens, moves]
                    arrivals.append(each.handle)
                    if each.images:
                        sequences[each.handle][2] = False
                        fetches.add(fetch := asyncio.create_task(self._fetch_images(each, sequences[each.handle])))
                        fetch.add_done_callback(fetches.discard)
                aborts.extend(message.abort)
                has_work.set()

        reading = asyncio.create_task(read())
        try:
            while await has_work.wait():
                first = {"cached_tokens": 0, "weights": {"version": self._settings.weight_version}}
                output = pb.WorkerOutput(updates=[pb.SequenceUpdate(handle=each, **first) for each in arrivals])
                output.MergeFrom(self._step(sequences, aborts, next(turns)))
                arrivals.clear()
                if not sequences:
                    has_work.clear()
                await context.write(output)
                if sequences:
                    await asyncio.sleep(self._step_seconds)
        finally:
            reading.cancel()
            sequences.clear()

    async def _fetch_images(self, sequence, state):
        for digest in {image.digest for image in sequence.images} - self._seen:
            await self.pixels.fetch(sequence.image_source, digest)
            self._seen.add(digest)
        state[2] = True

    def _step(self, sequences, aborts, rank):
        self._steps += 1
        ends = {handle: pb.FINISH_KIND_ABORT for handle in aborts if sequences.pop(handle, None)}
        aborts.clear()
        handles, tokens = [], []
        for handle, state in sequences.items():
            if state[2] and state[0] < state[1] and handle % self._ranks == rank:
                handles.append(handle)
                tokens.append(token_at(state[0], self._vocab_size, self._weights))
                state[0] += 1
            if state[0] == state[1]:
                ends[handle] = pb.FINISH_KIND_LENGTH
        for handle in ends:
            sequences.pop(handle, None)
        updates = [pb.SequenceUpdate(handle=handle, finish=pb.Finish(kind=kind)) for handle, kind in ends.items()]
        return pb.WorkerOutput(handles=handles, token_ids=tokens, updates=updates)


def main():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    parser.add_argument("--vocab-size", type=int, default=259)
    parser.add_argument("--step-seconds", type=float, default=0.01)
    parser.add_argument("--ranks", type=int, default=1, help="They share the sequences, and step in turn.")
    parser.add_argument("--weights", type=int, default=0, help="Each number gives other tokens.")
    parser.add_argument("--image-token-id", type=int)
    arguments = parser.parse_args()
    settings = resolve(arguments, {})
    logs.configure("worker", settings.log_level)
    worker = StandInWorker(settings, arguments.vocab_size, arguments.step_seconds, arguments.ranks, arguments.weights)
    if arguments.image_token_id is not None:
        worker.image_input = {"token_id": arguments.image_token_id, "token_side": 32}

    def register(server):
        add_WorkerServicer_to_server(worker, server)
        add_PixelsServicer_to_server(worker.pixels, server)

    address = join_address(settings.host, settings.port)
    membership = Membership(worker.id, "worker", settings, address, lambda: Lease(worker=worker.description()))
    uvloop.run(membership.serve(register, worker.running))


if __name__ == "__main__":
    main()
