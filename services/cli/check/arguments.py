"""The flags that `trunkline check` has besides those of `serve`."""

import argparse

from trunkline.cli.check.gpus import GPUS
from trunkline.cli.flag_types import json_object, positive_count

REQUESTS_PER_GPU = 32


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Planning").add_argument
    add("--gpus", metavar="8xH200", help=f"Plan for these in place of this machine's. Known: {', '.join(GPUS)}.")
    add("--gpu-spec", type=json_object, default={}, metavar="JSON", help="Figures of the GPU, such as `memory_gib`.")
    add(
        "--max-concurrency",
        type=positive_count,
        metavar="N",
        help=f"Estimate for this many requests in flight. Default: {REQUESTS_PER_GPU} for each GPU.",
    )
    add("--input-len", type=positive_count, default=2048, metavar="N", help="Tokens in each prompt. Default: 2048.")
    add("--output-len", type=positive_count, default=256, metavar="N", help="Tokens in each output. Default: 256.")
    add("--json", action="store_true", help="Print JSON in place of the report.")
