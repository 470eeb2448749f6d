"""A worker that writes the replies that a test has queued. It takes a worker's flags.

Its model folder holds the queue, `replies.json`, and gets each prompt's ids as a line of `prompts.jsonl`. Like a real
worker, it reports as cached the whole pages that a prompt shares with an earlier sequence.
"""

import argparse
import json
import random
from pathlib import Path

import uvloop

from trunkline.common import logs
from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import join_address
from trunkline.common.rpc import worker_pb2 as pb
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.common.token_ids import unpack_ids

PAGE_SIZE = 16


def shared_length(one, other):
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class ScriptedWorker(WorkerServicer):
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        model = pb.ModelDescription(
            vocab_size=config["vocab_size"], max_sequence_length=config["max_position_embeddings"], page_size=PAGE_SIZE
        )
        engine = pb.EngineState(max_running=64, token_capacity=2**24)
        self.description = pb.WorkerDescription(worker_id=new_member_id("worker"), model=model, engines=[engine])
        self._folder = folder
        self._sequences = []
        self._rng = random.Random(0)

    async def Describe(self, request, context):
        return self.description

    async def Lane(self, inputs, context):
        async for message in inputs:
            for sequence in message.submit:
                await self._answer(sequence, context)

    async def _answer(self, sequence, context):
        prompt, handle = unpack_ids(sequence.prompt_ids), sequence.handle
        with (self._folder / "prompts.jsonl").open("a") as prompts:
            print(prompt, file=prompts)
        reply, *rest = json.loads((queue := self._folder / "replies.json").read_text())
        queue.write_text(json.dumps(rest or [reply]))
        tokens = reply[: sequence.sampling.max_new_tokens]
        shared = max((shared_length(prompt[:-1], earlier) for earlier in self._sequences), default=0)
        self._sequences.append(prompt + tokens[:-1])

        update = pb.SequenceUpdate(handle=handle, cached_tokens=shared - shared % PAGE_SIZE)
        await context.write(pb.WorkerOutput(updates=[update]))
        sent = 0
        while chunk := tokens[sent : sent + self._rng.choice([1, 1, 3, 20])]:
            await context.write(pb.WorkerOutput(handles=[handle] * len(chunk), token_ids=chunk))
            sent += len(chunk)
        finish = pb.Finish(kind=pb.FINISH_KIND_LENGTH)
        if tokens == reply:
            finish = pb.Finish(kind=pb.FINISH_KIND_STOP, matched_token=reply[-1])
        await context.write(pb.WorkerOutput(updates=[pb.SequenceUpdate(handle=handle, finish=finish)]))


if __name__ == "__main__":
    add_flags(parser := argparse.ArgumentParser())
    settings = resolve(parser.parse_args(), {})
    logs.configure("worker", settings.log_level)
    worker = ScriptedWorker(Path(settings.model_path))
    address, lease = join_address(settings.host, settings.port), Lease(worker=worker.description)
    membership = Membership(lease.worker.worker_id, "worker", settings, address, lambda: lease)
    uvloop.run(membership.serve(lambda server: add_WorkerServicer_to_server(worker, server)))
