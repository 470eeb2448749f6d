"""A worker that says what its prompt tells it to, so that tests can script a model. It takes a worker's flags.

It repeats the last text between SAY and END_SAY, or else the whole prompt, a few tokens at a time. With a priority of
k above 0, it breaks its lane after k tokens, once.
"""

import argparse
import asyncio
import random

import grpc
import uvloop

from trunkline.common import logs
from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import join_address
from trunkline.common.rpc import worker_pb2 as pb
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.common.token_ids import unpack_ids

ADDED_TOKENS = ["<say>", "</say>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
EOS, SAY, END_SAY = 2, 259, 260
VOCAB_SIZE = SAY + len(ADDED_TOKENS)
CONTEXT_LENGTH = 32_768


def say(text):
    return f"<say>{text}</say>"


def with_added_tokens(prompt):
    """A user's message holds only the spellings of added tokens. Ids of printable ASCII start at 3."""
    text = "".join(map(chr, prompt))
    for token, spelling in enumerate(ADDED_TOKENS, SAY):
        text = text.replace("".join(chr(3 + ord(each) - ord("!")) for each in spelling), chr(token))
    return list(map(ord, text))


def script(prompt):
    backwards = with_added_tokens(prompt)[::-1]
    if END_SAY not in backwards:
        return [token for token in prompt if token != EOS]
    return backwards[backwards.index(END_SAY) + 1 : backwards.index(SAY)][::-1]


class Parrot(WorkerServicer):
    def __init__(self):
        model = pb.ModelDescription(vocab_size=VOCAB_SIZE, max_sequence_length=CONTEXT_LENGTH, page_size=16)
        engine = pb.EngineState(max_running=4096, token_capacity=2**24)
        self.description = pb.WorkerDescription(worker_id=new_member_id("worker"), model=model, engines=[engine])
        self._rng = random.Random(0)

    async def Describe(self, request, context):
        return self.description

    async def FlushCache(self, request, context):
        return pb.FlushCacheReply(flushed=True)

    async def StartProfile(self, request, context):
        return pb.ProfileReply()

    StopProfile = StartProfile

    async def Lane(self, inputs, context):
        async for message in inputs:
            for sequence in message.submit:
                await self._speak(sequence, context)

    async def _speak(self, sequence, context):
        sampling, done = sequence.sampling, len(unpack_ids(sequence.output_ids))
        tokens = [*script(unpack_ids(sequence.prompt_ids)), EOS][: sampling.max_new_tokens]
        end = sequence.priority if done < sequence.priority < len(tokens) else len(tokens)
        if sequence.HasField("dp_rank"):
            update = pb.SequenceUpdate(handle=sequence.handle, cached_tokens=0, dp_rank=sequence.dp_rank)
            await context.write(pb.WorkerOutput(updates=[update]))
        while done < end:
            chunk = tokens[done : min(end, done + self._rng.choice([1, 1, 2, 5, 30]))]
            await context.write(pb.WorkerOutput(handles=[sequence.handle] * len(chunk), token_ids=chunk))
            done += len(chunk)
        if end < len(tokens):
            await asyncio.sleep(0.02)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "as asked")
        finish = pb.Finish(kind=pb.FINISH_KIND_STOP if tokens[-1:] == [EOS] else pb.FINISH_KIND_LENGTH)
        await context.write(pb.WorkerOutput(updates=[pb.SequenceUpdate(handle=sequence.handle, finish=finish)]))


if __name__ == "__main__":
    add_flags(parser := argparse.ArgumentParser())
    settings, parrot = resolve(parser.parse_args(), {}), Parrot()
    logs.configure("worker", settings.log_level)
    address, lease = join_address(settings.host, settings.port), Lease(worker=parrot.description)
    membership = Membership(lease.worker.worker_id, "worker", settings, address, lambda: lease)
    uvloop.run(membership.serve(lambda server: add_WorkerServicer_to_server(parrot, server)))
