"""The flags of `trunkline bench`."""

import argparse
import os

from trunkline.cli.bench.matrix.models import CACHE_TYPES, FAMILY_WIDTHS, FORMATS
from trunkline.cli.connection import add_connection_flags
from trunkline.cli.flag_types import count_or_zero, json_object, positive_count, positive_rate


def add_benchmarks(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", dest="benchmark", required=True)
    parser.set_defaults(lora_name=[], dummy_loras=0, dummy_lora_rank=0, dummy_lora_modules=[])

    batch = benchmarks.add_parser("batch", help="Send whole batches at once: prefill and decode throughput.")
    _add_count(batch, "--batch-size", [1, 8, 32, 128], "Requests at once; each size is a row.")
    _add_shared(batch, input_len=1024)
    _add_loras(batch)

    serving = benchmarks.add_parser("serving", help="Keep a number of requests in flight: request rate and latency.")
    _add_count(serving, "--num-prompts", 128, "Requests in all.")
    _add_count(serving, "--max-concurrency", [32], "Requests in flight; each number is a row.")
    _add_shared(serving, input_len=2048)
    _add_loras(serving)

    agent = benchmarks.add_parser("agent", help="Let long conversations take turns: request rate and cache hits.")
    _add_count(agent, "--conversations", [24, 48], "Conversations in all; each number is a row.")
    _add_count(agent, "--max-concurrency", 16, "Requests in flight.")
    _add_count(agent, "--opening-len", 12512, "Tokens in a conversation's first prompt, which is not timed.")
    _add_count(agent, "--turns", 2, "Timed turns of each conversation. Each adds --input-len tokens.")
    _add_shared(agent, input_len=512, output_len=128)

    groups = benchmarks.add_parser("groups", help="Sample cached prompts many times at once: decode throughput.")
    _add_count(groups, "--groups", [8], "Distinct prompts; each number is a row.")
    _add_count(groups, "--samples", 16, "Requests for each prompt.")
    add = groups.add_argument
    add("--root-len", type=count_or_zero, default=0, metavar="N", help="Tokens that all prompts share. Default: 0.")
    _add_shared(groups, input_len=8192, output_len=192)

    stall = benchmarks.add_parser("stall", help="Send a long prompt while others decode: their longest gap.")
    _add_count(stall, "--batch-size", 16, "Requests that are decoding.")
    _add_count(stall, "--long-len", [32000], "Tokens in the long prompt; each number is a row.")
    _add_shared(stall, input_len=1024)

    screenshot = benchmarks.add_parser("screenshot", help="Send prompts with a new screenshot each: first token.")
    _add_count(screenshot, "--num-prompts", 8, "Requests in all.")
    _add_count(screenshot, "--max-concurrency", [1], "Requests in flight; each number is a row.")
    _add_count(screenshot, "--width", 1920, "Of each image, in pixels.")
    _add_count(screenshot, "--height", 1080, "Of each image, in pixels.")
    _add_shared(screenshot, input_len=32, output_len=16)

    gsm8k = benchmarks.add_parser("gsm8k", help="Score a server on GSM8K, few-shot.")
    add = gsm8k.add_argument
    add("--data", required=True, metavar="DIR", help="A folder with test.jsonl, and shots.jsonl or train.jsonl.")
    add("--num-shots", type=count_or_zero, default=5, metavar="N", help="Solved examples in each prompt. Default: 5.")
    _add_count(gsm8k, "--num-questions", 200, "Questions to ask.")
    _add_count(gsm8k, "--max-new-tokens", 512, "The longest answer.")
    _add_count(gsm8k, "--max-concurrency", 128, "Requests in flight.")

    mmlu = benchmarks.add_parser("mmlu", help="Score a server on MMLU, few-shot.")
    add = mmlu.add_argument
    add("--data", required=True, metavar="DIR", help="A folder with test/SUBJECT_test.csv and dev/SUBJECT_dev.csv.")
    add("--subjects", nargs="+", metavar="NAME", help="Default: all.")
    add("--num-shots", type=count_or_zero, default=5, metavar="N", help="Solved examples in each prompt. Default: 5.")
    add("--num-questions", type=positive_count, metavar="N", help="Questions, spread over the subjects. Default: all.")
    _add_count(mmlu, "--max-concurrency", 128, "Requests in flight.")

    allreduce = benchmarks.add_parser("allreduce", help="Time each all-reduce on this machine. It needs no server.")
    add = allreduce.add_argument
    add("--tp-size", "--tp", type=positive_count, default=2, metavar="N", help="Ranks, each with a GPU. Default: 2.")
    _add_count(allreduce, "--hidden-size", 4096, "Values in each token.")
    _add_count(allreduce, "--max-tokens", 8192, "The largest message.")
    add("--enable-symm-mem", action="store_true", help="Give NCCL symmetric memory.")
    add("--gpu-id-step", type=count_or_zero, default=1, metavar="N", help="As in `trunkline serve`. Default: 1.")

    _add_matrix(
        benchmarks.add_parser("matrix", help="Time each family and format against its floor. It needs no server.")
    )

    for benchmark in (batch, serving, agent, groups, stall, screenshot, gsm8k, mmlu):
        add_connection_flags(benchmark)
    for benchmark in benchmarks.choices.values():
        benchmark.add_argument("--output-file", metavar="FILE", help="Write the JSON here instead of printing it.")


def _add_matrix(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, names in ("--families", FAMILY_WIDTHS), ("--formats", FORMATS), ("--cache-types", CACHE_TYPES):
        add(flag, nargs="+", choices=[*names], default=[], metavar="NAME", help=f"Only these, of: {', '.join(names)}.")
    add("--all-combinations", action="store_true", help="Each family in every format and cache type.")
    phases = ["decode", "prefill"]
    add("--phases", nargs="+", choices=phases, default=phases, metavar="NAME", help="Only decode, or only prefill.")
    _add_count(parser, "--batch-size", [1, 8, 64, 256], "Sequences in a decode step.")
    _add_count(parser, "--context-len", [1024, 32768], "Tokens that each of them has cached.")
    _add_count(parser, "--input-len", [256, 2048, 32768], "Tokens in a prompt.")
    add("--bandwidth", type=positive_rate, metavar="TB/S", help="The memory bandwidth. By default it is measured.")
    add("--tflops", type=positive_rate, metavar="TFLOP/S", help="The 16-bit GEMM rate. By default it is measured.")
    add("--device", choices=("auto", "cuda", "cpu"), default="auto", help="As in `trunkline serve`.")
    add(
        "--kernels",
        type=json_object,
        nargs="+",
        default=[{}],
        metavar="JSON",
        help="As in `serve`. Several are compared.",
    )
    add("--profile", action="store_true", help="Also trace each cell, and list the GPU kernels that take its time.")
    add("--top-k", type=count_or_zero, default=0, metavar="N", help="For sampling. Default: 0, which is off.")
    add("--top-p", type=positive_rate, default=1.0, metavar="P", help="For sampling. Default: 1, which is off.")
    add("--json-model-override-args", type=json_object, default={}, metavar="JSON", help="Keys for every config.")
    add("--jobs", type=positive_count, default=os.cpu_count(), metavar="N", help="The most models that start at once.")
    add("--timeout", type=positive_rate, default=600, metavar="SECONDS", help="For a start or a cell. Default: 600.")
    add("--commit", metavar="ID", help="For the JSON. By default, that of this checkout.")


def _add_shared(parser: argparse.ArgumentParser, input_len: int, output_len: int = 256) -> None:
    _add_count(parser, "--input-len", input_len, "Tokens in each prompt.")
    _add_count(parser, "--output-len", output_len, "Tokens in each output.")
    _add_count(parser, "--repeats", 1, "Measurements of each row; the table shows their medians.")
    add = parser.add_argument
    add(
        "--warmup-output-len",
        type=count_or_zero,
        metavar="N",
        help="Warm up with one round of outputs this long; 0 skips it. By default, each row is first run in full.",
    )
    add("--extra-request-body", type=json_object, default={}, metavar="JSON", help="More fields for each request.")
    add("--model", metavar="MODEL", help="A folder with config.json, or a repo: gives the vocabulary and the experts.")
    add(
        "--json-model-override-args",
        type=json_object,
        metavar="JSON",
        help="Keys of --model's config, as the server has.",
    )
    add(
        "--bandwidth",
        type=positive_rate,
        metavar="TB/S",
        help="The device's memory bandwidth. With --model, shows floors.",
    )
    add(
        "--tflops",
        type=positive_rate,
        metavar="TFLOP/S",
        help="The device's GEMM rate. Adds the floors that need prefill.",
    )
    add(
        "--vocab-size",
        type=positive_count,
        metavar="N",
        help="Prompt ids lie below this. By default the model's, or 1000.",
    )
    add("--commit", metavar="ID", help="The server's commit, for the JSON. By default, that of this checkout.")


def _add_loras(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--lora-name", nargs="+", default=[], metavar="NAME", help="Loaded adapters, which the requests use in turn.")
    add(
        "--dummy-loras",
        type=count_or_zero,
        default=0,
        metavar="N",
        help="Load this many random adapters for the run, on a local server with --load-format dummy. "
        "--api-key must be its admin key.",
    )
    _add_count(parser, "--dummy-lora-rank", 16, "Their rank.")
    parser.add_argument(
        "--dummy-lora-modules",
        nargs="+",
        default=["q_proj", "k_proj", "v_proj", "o_proj"],
        metavar="NAME",
        help="The modules that they change, where `experts` is the routed experts. Default: attention's four.",
    )


def _add_count(parser: argparse.ArgumentParser, flag: str, default: int | list[int], help: str) -> None:
    several = isinstance(default, list)
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    parser.add_argument(
        flag,
        type=positive_count,
        nargs="+" if several else None,
        default=default,
        metavar="N",
        help=f"{help} Default: {shown}.",
    )
