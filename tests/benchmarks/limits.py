"""Whether a request at a limit hurts the others: `python -m tests.benchmarks.limits [CASE...]`.

Each case is sent at a tenth of its limit and then at the limit, to a real server with a tiny model, while one client
streams and another polls `/ready`. `busy ms` is the most CPU time that the router used during one such poll, which
depends less on the machine's load than the wait does. The exit status is 1 if any case misses a bound.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.benchmarks.limit_cases import CASES, CONTEXT_LENGTH, VOCAB_SIZE
from tests.support.servers import eventually, serving

READY_SECONDS, PAUSE_SECONDS, SERVICE_BYTES = 0.25, 0.5, 10**9
# Ten times the input may cost this many times as much. Smaller costs than the floors are noise.
GROWTH, FLOOR_SECONDS, FLOOR_BYTES = 15, 0.15, 32 * 2**20
SERVICES = ("router", "tokenizer", "detokenizer", "worker")
TEMPLATE = (
    "{# Calls are in <tool_call>. #}{% if tools %}<|im_start|>system\n{{ tools | tojson(indent=4) }}<|im_end|>\n"
    "{% endif %}{% if is_quadratic %}{% for a in messages %}{% for b in messages if not b.role %}{% endfor %}"
    "{% endfor %}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Cost:
    status: int
    reply_start: bytes
    seconds: float
    ready_wait: float
    stream_pause: float
    router_busy: float
    peaks: dict


def write_model(folder):
    """The tests' tiny model, with enough tokens for the limits on biases and logprobs."""
    from tests.support.checkpoints import write_checkpoint

    write_checkpoint(folder, "llama", vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT_LENGTH)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    pairs = itertools.product([chr(code) for code in range(33, 127)], repeat=2)
    for pair in itertools.islice(pairs, VOCAB_SIZE - len(vocabulary)):
        vocabulary["".join(pair)] = len(vocabulary)
        tokenizer["model"]["merges"].append(pair)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=600))


def post(connection, path, body, headers=None):
    connection.request("POST", path, body, {"Content-Type": "application/json", **(headers or {})})
    return connection.getresponse()


def ready_waits(server, clock=time.monotonic):
    with connect(server) as connection:
        while True:
            began = clock()
            connection.request("GET", "/ready")
            response = connection.getresponse()
            response.read()
            assert response.status == 200
            yield clock() - began
            time.sleep(0.01)


def stream_pauses(server):
    """A stream is replaced before it grows slow, so the wait for a first token counts as a pause too."""
    body = json.dumps({"prompt": [5], "max_tokens": 8192, "ignore_eos": True, "stream": True})
    last = time.monotonic()
    while True:
        with connect(server) as connection:
            response = post(connection, "/v1/completions", body)
            assert response.status == 200, response.read()
            while data := response.read1():
                assert b'data: {"error"' not in data, data
                now = time.monotonic()
                yield now - last
                last = now


class Bystander(threading.Thread):
    """Keeps the longest of the waits that a generator yields."""

    def __init__(self, waits):
        super().__init__(daemon=True)
        self._waits, self._is_done, self._longest = waits, False, 0.0
        next(waits)
        self.start()

    def run(self):
        longest, self._longest = 0.0, float("inf")  # It stays infinite if the bystander's request fails.
        with contextlib.closing(self._waits):
            while not self._is_done:
                longest = max(longest, next(self._waits))
        self._longest = longest

    def finish(self):
        self._is_done = True
        self.join()
        return self._longest


def front_processes(server):
    children = psutil.Process(server.process.pid).children()
    return {name: next(child for child in children if name in child.cmdline()) for name in SERVICES}


def peak_bytes(process):
    [line] = [line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line]
    return int(line.split()[1]) * 1024


def measure(server, request):
    body = json.dumps(request.body | request.prepare(server), ensure_ascii=False, separators=(",", ":")).encode()
    request.body, processes = None, front_processes(server)
    for process in processes.values():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak of resident memory.
    router_busy = ready_waits(server, lambda: sum(processes["router"].cpu_times()[:2]))
    bystanders = [Bystander(waits) for waits in (ready_waits(server), stream_pauses(server), router_busy)]
    began = time.monotonic()
    with connect(server) as connection:
        response = post(connection, request.path, body, request.headers)
        start = response.read(200)
        while response.read(2**16):
            pass
    seconds = time.monotonic() - began
    time.sleep(0.3)  # Freeing a request can hold a service too.
    waits = [bystander.finish() for bystander in bystanders]
    eventually(server.is_idle)
    return Cost(response.status, start, seconds, *waits, {name: peak_bytes(each) for name, each in processes.items()})


def misses(request, tenth, full, before):
    for cost in (tenth, full):
        if cost.status not in request.statuses or cost.reply_start.startswith(b'data: {"error"'):
            yield f"status {cost.status}: {cost.reply_start}"
        if cost.ready_wait >= READY_SECONDS:
            yield "/ready waited"
        if cost.stream_pause >= PAUSE_SECONDS:
            yield "the stream paused"
    if full.seconds > GROWTH * max(tenth.seconds, FLOOR_SECONDS):
        yield "time grew faster than the input"
    for name, peak in full.peaks.items():
        if peak >= SERVICE_BYTES:
            yield f"the {name} passed 1 GB"
        if peak - before[name] > GROWTH * max(tenth.peaks[name] - before[name], FLOOR_BYTES):
            yield f"the {name}'s memory grew faster than the input"


def run(server, name, scale):
    before = {service: process.memory_info().rss for service, process in front_processes(server).items()}
    tenth, full = measure(server, CASES[name](scale / 10)), measure(server, request := CASES[name](scale))
    problems = list(dict.fromkeys(misses(request, tenth, full, before)))
    waits = (
        1e3 * max(getattr(cost, kind) for cost in (tenth, full))
        for kind in ("ready_wait", "stream_pause", "router_busy")
    )
    figures = [f"{full.status:6}", f"{tenth.seconds:7.2f}", f"{full.seconds:7.2f}", *(f"{wait:8.0f}" for wait in waits)]
    print(f"{name:30}", *figures, *(f"{peak / 1e6:11.0f}" for peak in full.peaks.values()), *problems, flush=True)
    return not problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="the share of each limit to use, for a quick trial")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", write_model(Path(folder)), "--device", "cpu", "--dtype", "float32"]
        with serving(*flags, "--chat-template", TEMPLATE, env={"OMP_NUM_THREADS": "1"}) as server:
            print(
                f"{'case':30} status tenth s  full s ready ms pause ms  busy ms",
                *(f"{name:>11}" for name in SERVICES),
                "(MB)",
            )
            passed = [run(server, name, arguments.scale) for name in arguments.cases or CASES]
    print(f"{sum(passed)} of {len(passed)} within bounds, at a load average of {os.getloadavg()[0]:.1f}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
