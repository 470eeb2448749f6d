"""A router that times the entry points of its logs and metrics. At SIGUSR1 it prints their CPU time, and starts anew.

Comparing runs with and without logs cannot resolve one percent, and timing the same code in a loop would flatter it.
"""

import json
import signal
import sys
import time
import timeit
from collections import Counter

from trunkline.cli.main import main
from trunkline.router.metrics import RouterMetrics
from trunkline.router.routing.lane import Attempt
from trunkline.router.telemetry import load_history, recorder
from trunkline.router.telemetry.record import RequestRecord

ENTRY_POINTS = {
    recorder: ["_start_reply"],
    recorder.Recorder: ["_begin", "_end", "flush", "reply_counts"],
    RequestRecord: ["note_admission", "attempt_span"],
    RouterMetrics: ["count_step", "count_first_token", "count_sample", "state"],
    load_history: ["_log_load"],
    load_history.ModelHistory: ["add"],
    load_history.LoadHistory: ["_note_changed_members"],
}

seconds, is_timing = Counter(), False


def timed(function):
    def wrapper(*arguments):
        global is_timing
        if is_timing:
            return function(*arguments)
        is_timing, _ = True, time.thread_time()  # The first reading is slower than the rest.
        before, began = time.thread_time(), time.thread_time()
        result = function(*arguments)
        spent, is_timing = time.thread_time() - began, False
        seconds[function.__qualname__] += spent - (began - before)  # Less what a reading costs.
        seconds["timing"] += 4 * (began - before)
        return result

    return wrapper


def seconds_per_token():
    """What `Lane._record` does for the metrics at each token. It is too short to time there, and is in a hot loop."""
    names = {"attempts": [Attempt(None, None) for _ in range(256)]}

    def loop_seconds(body):
        code = f"now, moments = 1.0, []\nfor attempt in attempts: {body}"
        return min(timeit.repeat(code, timer=time.thread_time, number=20, globals=names)) / 20 / 256

    return loop_seconds("moments.append(attempt.last_token_at); attempt.last_token_at = now") - loop_seconds("pass")


def report(number, frame):
    print(f"\nSECONDS {json.dumps(seconds | Counter(token=seconds_per_token()))}", file=sys.stderr, flush=True)
    seconds.clear()


if __name__ == "__main__":
    for owner, names in ENTRY_POINTS.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    signal.signal(signal.SIGUSR1, report)
    main()
