"""Runs a benchmark: warm-up, measurements, report."""

import argparse
import asyncio
import operator
import sys

import uvloop
from msgspec.structs import astuple

from trunkline.cli.bench import dummy_loras, report, workloads
from trunkline.cli.bench.client import Client, DecodeCounts, ServerDescription, Trace
from trunkline.cli.bench.floors import Floors, ModelShape
from trunkline.cli.bench.screenshots import ScreenshotWorkload
from trunkline.cli.bench.workloads import Figures, Workload
from trunkline.cli.connection import open_session
from trunkline.cli.errors import CommandError
from trunkline.common.heap import keep_freed_memory

_FALLBACK_VOCAB_SIZE = 1000


def run(arguments: argparse.Namespace) -> None:
    if arguments.bandwidth and not arguments.model:
        raise CommandError("--bandwidth needs --model")
    if arguments.tflops and not arguments.bandwidth:
        raise CommandError("--tflops needs --bandwidth")
    if (overrides := arguments.json_model_override_args) and not arguments.model:
        raise CommandError("--json-model-override-args needs --model")
    keep_freed_memory()
    model = ModelShape.load(arguments.model, overrides) if arguments.model else None
    server, results = uvloop.run(_results(arguments, model))
    print(report.table(results))

    names = ("benchmark", "base_url", "model", "json_model_override_args", "bandwidth", "tflops")
    inputs = {name: getattr(arguments, name) for name in names}
    if arguments.lora_name or arguments.dummy_loras:
        lora_flags = ("lora_name",) if arguments.lora_name else ("dummy_loras", "dummy_lora_rank", "dummy_lora_modules")
        inputs |= {name: getattr(arguments, name) for name in lora_flags}
    commit = arguments.commit or report.checkout_commit()
    report.write_json({**inputs, "commit": commit, "server": server, "results": results}, arguments.output_file)


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    lengths = arguments.input_len, arguments.output_len
    match arguments.benchmark:
        case "batch":
            return [workloads.BatchWorkload(size, size, *lengths) for size in arguments.batch_size]
        case "serving":
            total = arguments.num_prompts
            return [workloads.ServingWorkload(total, min(most, total), *lengths) for most in arguments.max_concurrency]
        case "screenshot":
            total, size = arguments.num_prompts, (arguments.width, arguments.height)
            return [ScreenshotWorkload(total, min(most, total), *lengths, *size) for most in arguments.max_concurrency]
        case "agent":
            most, turns, opening = arguments.max_concurrency, arguments.turns, arguments.opening_len
            return [
                workloads.AgentWorkload(count * turns, min(most, count), *lengths, count, opening)
                for count in arguments.conversations
            ]
        case "groups":
            if (root := arguments.root_len) > arguments.input_len:
                raise CommandError("--root-len must not exceed --input-len")
            sizes = {count: count * arguments.samples for count in arguments.groups}
            return [workloads.GroupsWorkload(size, size, *lengths, count, root) for count, size in sizes.items()]
        case _:
            size = arguments.batch_size
            return [workloads.StallWorkload(size, size, *lengths, length) for length in arguments.long_len]


async def _results(
    arguments: argparse.Namespace, model: ModelShape | None
) -> tuple[ServerDescription, list[report.Result]]:
    floors = Floors(model, arguments.bandwidth, arguments.tflops) if model and arguments.bandwidth else None
    vocab_size = arguments.vocab_size or (model.vocab_size if model else _FALLBACK_VOCAB_SIZE)
    results = []
    extra, shape = arguments.extra_request_body, (arguments.dummy_lora_rank, arguments.dummy_lora_modules)
    async with (
        open_session(arguments.base_url, arguments.api_key) as session,
        dummy_loras.loaded(session, arguments.dummy_loras, *shape, extra.get("model")) as dummies,
    ):
        client = Client(session, vocab_size, extra, arguments.lora_name or dummies)
        for workload in _workloads(arguments):
            if (length := arguments.warmup_output_len) != 0:
                await _measure(client, workload if length is None else workload.warmup(length), model)
            runs = []
            for _ in range(arguments.repeats):
                runs.append(await _measure(client, workload, model))
                print(report.one_line(workload, runs[-1]), file=sys.stderr)
            results.append(
                report.Result(workload, report.medians(runs), workload.floors(floors) if floors else {}, runs)
            )
        return await client.describe_server(), results


async def _send(client: Client, workload: Workload) -> tuple[list[Trace], DecodeCounts]:
    """Also returns what the server counted meanwhile. Counting starts once all of a batch's requests have begun."""
    before = await client.decode_counts()
    when_full: list[asyncio.Task[DecodeCounts]] = []

    def count_from_here() -> None:
        if workload.requests > 1:
            when_full.append(asyncio.create_task(client.decode_counts()))

    try:
        traces = await workload.send(client, count_from_here)
        full = await when_full[0] if when_full else before
    finally:
        for task in when_full:
            task.cancel()
    after = await client.decode_counts()
    start = full if full.decode_steps < after.decode_steps else before
    return traces, DecodeCounts(*map(operator.sub, astuple(after), astuple(start)))


async def _measure(client: Client, workload: Workload, model: ModelShape | None) -> Figures:
    traces, counts = await _send(client, workload)
    steps, tokens, experts = counts.decode_steps, counts.decode_tokens, counts.decode_distinct_experts
    rejected = counts.proposed_drafts - counts.accepted_drafts
    batch = (tokens + rejected) / steps if steps else None
    figures = workload.figures(traces)
    if counts.decode_selected_entries:
        figures["buffer_hit_percent"] = 100 - 100 * counts.decode_missed_entries / counts.decode_selected_entries
    rate = figures.get("decode_tokens_per_second")
    return figures | {
        "ms_per_step": 1000 * tokens / steps / rate if counts.proposed_drafts and rate else None,
        "mean_decode_batch": batch,
        "distinct_experts": experts / steps if steps and experts else None,
        "uniform_distinct_experts": model.uniform_distinct_experts(batch) if model and batch and experts else None,
    }
