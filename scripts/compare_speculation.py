"""Decode speed at batch 1 with and without NGRAM drafts, on a task that copies and on one that does not.

Usage, from the top of the checkout: python -m scripts.compare_speculation MODEL [FLAGS...]
"""

import inspect
import statistics
import sys
import time

from tests.support.servers import serving

REPEATS, OUTPUT = 3, 160
TASKS = {
    "copying": f"Repeat this code exactly:\n\n```python\n{inspect.getsource(statistics.median)}```",
    "free text": "Write a story about a lighthouse keeper.",
}


def answer(server, task):
    """The text, and the tokens a second after the first."""
    body = {"model": "any", "messages": [{"role": "user", "content": task}], "temperature": 0, "max_tokens": OUTPUT}
    events = [
        (time.perf_counter(), event)
        for event in server.stream("/v1/chat/completions", **body, stream_options={"include_usage": True})
    ]
    pieces = [(at, text) for at, event in events for each in event["choices"] if (text := each["delta"].get("content"))]
    seconds = events[-1][0] - pieces[0][0]
    return "".join(text for _, text in pieces), (events[-1][1]["usage"]["completion_tokens"] - 1) / seconds


def measure(*flags):
    with serving(*flags) as server:
        runs = {name: [answer(server, task) for _ in range(1 + REPEATS)][1:] for name, task in TASKS.items()}
    return {name: (each[0][0], statistics.median(speed for _, speed in each)) for name, each in runs.items()}


if __name__ == "__main__":
    plain, drafting = (measure(*sys.argv[1:], "--speculative-algorithm", name) for name in ("NONE", "NGRAM"))
    for name in TASKS:
        same = "the same text" if plain[name][0] == drafting[name][0] else "ANOTHER TEXT"
        print(f"{name}: {plain[name][1]:.1f} tok/s, and {drafting[name][1]:.1f} with drafts; {same}")
