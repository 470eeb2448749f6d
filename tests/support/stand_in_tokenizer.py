"""A tokenizer service with one token for each character. It takes a tokenizer's flags.

A text that starts with POISON kills it, and one that starts with SLOW takes a second.
"""

import argparse
import asyncio
import os
import signal

import uvloop

from trunkline.common import logs
from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import join_address
from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerServicer, add_TokenizerServicer_to_server
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.common.token_ids import pack_ids

POISON, SLOW = "poison", "slow"


class StandInTokenizer(TokenizerServicer):
    async def Encode(self, request, context):
        texts = request.texts.texts
        if texts[0].startswith(POISON):
            os.kill(os.getpid(), signal.SIGKILL)
        if texts[0].startswith(SLOW):
            await asyncio.sleep(1)
        return pb.EncodeReply(prompts=[{"ids": pack_ids(list(text.encode())), "length": len(text)} for text in texts])


if __name__ == "__main__":
    add_flags(parser := argparse.ArgumentParser())
    settings = resolve(parser.parse_args(), {})
    logs.configure("tokenizer", settings.log_level)
    membership = Membership(
        new_member_id("tokenizer"), "tokenizer", settings, join_address(settings.host, settings.port)
    )
    uvloop.run(membership.serve(lambda server: add_TokenizerServicer_to_server(StandInTokenizer(), server)))
