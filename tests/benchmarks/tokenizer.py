"""CPU time and peak memory of the tokenizer service's work, without gRPC.

    python -m tests.benchmarks.tokenizer chat [TEMPLATE.jinja ...]    A chat of 100,000 tokens
    python -m tests.benchmarks.tokenizer limits [TEMPLATE.jinja ...]  The most expensive requests within the limits

It uses Granite's tokenizer, with its own template and with those given. To compare releases, change PYTHONPATH.
"""

import json
import multiprocessing
import random
import resource
import sys
import time
from pathlib import Path

from trunkline.common.rpc.tokenizer_pb2 import Conversation, EncodeRequest, Texts
from trunkline.common.settings import Settings
from trunkline.router.requests import limits
from trunkline.tokenizer.codec import Codec

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SPELLING = "<|end_of_text|>"
RARE = "\U00020000"  # Each of its four bytes becomes a token.
WORDS = ["the", "rain", "fell", "on", "value[3]", "a<b", "return", "quickly,", "files", "of", "42", "line.\n"]
HI = {"role": "user", "content": "Hi"}


def conversation(messages, tools=()):
    messages_json, tools_json = (json.dumps(each, ensure_ascii=False).encode() for each in (messages, tools))
    return EncodeRequest(
        conversation=Conversation(messages_json=messages_json, tools_json=tools_json if tools else b"")
    )


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


def tool_round(arguments, result):
    call = {"id": "c", "type": "function", "function": {"name": "t0", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]


def agent_chat(rounds, with_spellings):
    rng = random.Random(0)
    words = 51_000 // rounds - 22
    texts = [" ".join(rng.choices(WORDS, k=words)) + SPELLING * with_spellings for _ in range(rounds)]
    messages = [HI, *(message for text in texts for message in tool_round({"path": "a.py"}, text))]
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(8)}}
    return conversation(messages, [tool(f"t{index}", schema) for index in range(20)])


def time_chats(codec):
    for rounds in (1, 50, 500):
        for with_spellings in (False, True):
            request, times = agent_chat(rounds, with_spellings), []
            for _ in range(5):
                start = time.process_time()
                tokens = codec.encode(request).prompts[0].length
                times.append(time.process_time() - start)
            print(f"  {rounds:3} calls, spellings {with_spellings!s:5}: {tokens} tokens, {min(times) * 1000:.0f} ms")


def nested_tool(share):
    schema = {"enum": [0] * int(share * 2**18)}
    for _ in range(88):
        schema = {"items": schema}
    return conversation([HI], [tool("t0", schema)])


def text_bytes(share):
    return int(limits.TEXT_BYTES * share)


EXPENSIVE = {
    "one word": lambda share: EncodeRequest(texts=Texts(texts=[RARE * (text_bytes(share) // 4)])),
    "short words": lambda share: EncodeRequest(texts=Texts(texts=["a " * (text_bytes(share) // 2)])),
    "many texts": lambda share: EncodeRequest(texts=Texts(texts=[RARE * 128] * (text_bytes(share) // 512))),
    "spellings": lambda share: conversation([HI | {"content": RARE + SPELLING * (text_bytes(share) // 15)}]),
    "messages": lambda share: conversation([HI | {"content": "a" * 60}] * int(limits.MESSAGES * share)),
    "calls": lambda share: conversation([HI, *tool_round({}, "a") * int(limits.MESSAGES // 2 * share)]),
    "arguments": lambda share: conversation([HI, *tool_round({"a": [[]] * (text_bytes(share) // 9)}, "a")]),
    "nested tool": nested_tool,
}


def measure(codec, name, share):
    request, start = EXPENSIVE[name](share), time.process_time()
    try:
        result = f"{codec.encode(request).prompts[0].length} tokens"
    except Exception as error:  # Its class is in another module in older releases.
        result = str(error)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"  {name:12} x {share}: {seconds:5.2f} s, {peak} MiB, {result}", flush=True)


def measure_limits(codec):
    for name in EXPENSIVE:
        for share in (0.1, 1.0):  # A process for each, because the peak never falls.
            process = multiprocessing.get_context("fork").Process(target=measure, args=(codec, name, share))
            process.start()
            process.join()


if __name__ == "__main__":
    for template in ["", *sys.argv[2:]]:
        print(Path(template).stem or "Granite", flush=True)
        run = {"chat": time_chats, "limits": measure_limits}[sys.argv[1]]
        run(Codec(Settings(model_path=MODEL, chat_template=template)))
