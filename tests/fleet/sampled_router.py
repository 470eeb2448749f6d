"""A router that samples its own stack as it uses the CPU. At SIGUSR1, it logs its samples so far, and starts anew.

Comparing runs with and without logs cannot resolve one percent, and timing the same code in a loop would flatter it.
"""

import re
import signal
import sys
from collections import Counter

from trunkline.cli.main import main

TELEMETRY = re.compile(r"/(logging|telemetry|prometheus_client)/|/(logs|metrics|monitoring|prometheus|tracing)\.py$")

samples = Counter()


def take_sample(number, frame):
    is_telemetry, innermost = False, frame
    while frame and not is_telemetry:
        # The recorder's wrapper is above every handler, so only its own lines count.
        is_wrapper = frame.f_code.co_name == "recorded_app" and frame is not innermost
        is_telemetry, frame = not is_wrapper and bool(TELEMETRY.search(frame.f_code.co_filename)), frame.f_back
    samples[is_telemetry] += 1


def report(number, frame):
    print(f"\nSAMPLES {samples[True]} {samples.total()}", file=sys.stderr, flush=True)
    samples.clear()


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, take_sample)
    signal.signal(signal.SIGUSR1, report)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    main()
