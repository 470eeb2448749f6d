"""A router that times the entry points of its logs and metrics. At SIGUSR1 it prints their CPU time, and starts anew.

Comparing runs with and without logs cannot resolve one percent, and timing the same code in a loop would flatter it.
"""

import json
import signal
import sys
import time
from collections import Counter

from trunkline.cli.main import main
from trunkline.common.logs import BatchedLines
from trunkline.router.metrics import RouterMetrics
from trunkline.router.telemetry import load_history, recorder
from trunkline.router.telemetry.record import RequestRecord

ENTRY_POINTS = {
    recorder: ["_id_of"],
    recorder.Recorder: ["_begin", "_end", "reply_counts"],
    RequestRecord: ["note_admission", "attempt_span"],
    BatchedLines: ["flush"],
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
        return result

    return wrapper


def report(number, frame):
    print(f"\nSECONDS {json.dumps(seconds)}", file=sys.stderr, flush=True)
    seconds.clear()


if __name__ == "__main__":
    for owner, names in ENTRY_POINTS.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    signal.signal(signal.SIGUSR1, report)
    main()
