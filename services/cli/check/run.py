"""Runs the check, and prints its report."""

import argparse
import sys

import msgspec

from trunkline.cli.check import estimates
from trunkline.cli.check.arguments import REQUESTS_PER_GPU
from trunkline.cli.check.estimates import Load
from trunkline.cli.check.findings import Findings, examine
from trunkline.cli.check.gpus import Gpu, find_gpu, planned_devices
from trunkline.cli.check.ranking import Deployment, deployment, ranked
from trunkline.cli.preflight import check_machine, check_worker_settings, fetch_config
from trunkline.common.models.specs import MoeSpec
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel

FORMAT_VERSION = 1
_MOST_PROBLEMS = 20


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    """Exits with status 1 if the model cannot be served with these flags."""
    check_worker_settings(settings)
    settings = resolve_parallel(settings)
    ranks, planned = settings.replica_ranks * settings.dp_size, None
    if arguments.gpus is None:
        check_machine(settings)
    else:
        planned = planned_devices(arguments.gpus, arguments.gpu_spec, ranks)
    findings = examine(settings, fetch_config(settings), planned, search=True)
    model = findings.model
    gpu = find_gpu(model.devices.name, arguments.gpu_spec) if model.devices.capability else None
    concurrency = arguments.max_concurrency or REQUESTS_PER_GPU * model.layout_gpus
    load = Load(concurrency, arguments.input_len, arguments.output_len)
    given = deployment(model, model.given, settings.dp_size, gpu, load) if model.given else None
    layouts = ranked(model, gpu, load)
    found = findings.header_problem, *model.problems, model.given and model.given.shortage, findings.tokenizer_problem
    problems = list(dict.fromkeys(problem for problem in found if isinstance(problem, str)))
    if arguments.json:
        print(_json(findings, problems, load, given, layouts))
    else:
        sections = [_summary(findings, given), _layouts(findings, given, layouts, load)]
        sections += [_assumptions(gpu)] if gpu and any(each.speed for each in layouts) else []
        print(*("\n".join(lines) for lines in (*sections, _verdict(settings, problems)) if lines), sep="\n\n")
    if problems:
        sys.exit(1)


def _summary(findings: Findings, given: Deployment | None) -> list[str]:
    model, spec, devices = findings.model, findings.model.spec, findings.model.devices
    moe = next((mlp for _, mlp in spec.layers if isinstance(mlp, MoeSpec)), None)
    experts = f", {moe.top_k} of {moe.experts} experts for each token" if moe else ""
    rows = {
        "Model": f"{spec.model_type}, {len(spec.layers)} layers{experts}, a context of {spec.max_context:,}",
        "Weights": ", ".join([*map(str.upper, model.weight_formats), model.dtype]),
        "Tensors": "not checked" if model.tensors is None else f"{model.tensors:,} checked",
        "Devices": f"{devices.count} x {devices.name} with {_gigabytes(devices.memory_bytes)} GB",
    }
    if devices.capability is None:
        rows["Devices"] += "; --gpus plans for GPUs"
    if model.host_table_bytes:
        rows["Host"] = f"{_gigabytes(model.host_table_bytes)} GB of pinned memory for a table, once for each machine"
    if findings.parsers:
        rows["Parsers"] = "reasoning {}, tool calls {}".format(*(name or "none" for name in findings.parsers))
    if given:
        rank = given.rank
        rows["Layout"] = given.flags
        rows["Each rank"] = (
            f"{_gigabytes(rank.weight_bytes)} GB of weights, {_gigabytes(rank.cache_bytes)} GB of KV cache, "
            f"about {_gigabytes(rank.working_bytes)} GB of working memory"
        )
        if not rank.shortage:
            rows["KV cache"] = f"{given.cache_tokens:,} tokens; a sequence may have {rank.max_sequence_length:,}"
        rows["Drafts"] = f"up to {rank.drafts} for each sequence in a step" if rank.drafts else "none"
        if model.draft_obstacle:
            rows["Drafts"] += f". The MTP head is not used: {model.draft_obstacle}"
    return [f"{name + ':':<11}{text}" for name, text in rows.items()]


def _layouts(findings: Findings, given: Deployment | None, layouts: list[Deployment], load: Load) -> list[str]:
    model = findings.model
    if not layouts:
        return ["No layout fits, on these GPUs or on more of them."] if model.devices.capability else []
    title = f"Layouts for {model.layout_gpus} x {model.devices.name}"
    if model.layout_gpus > model.devices.count:
        title = f"No layout fits on {model.devices.count}. {title}"
    heads = ["Flags", "Workers", "Weights GB", "Cache tokens"]
    if any(each.speed for each in layouts):
        title += f", with {load.concurrency} requests of {load.input_len:,} + {load.output_len:,} tokens in flight"
        heads += ["Alone ms", "Running", "Step ms", "Prefill tok/s", "Output tok/s"]
    elif (length := load.input_len + load.output_len) > max(each.rank.max_sequence_length for each in layouts):
        title += f", none of which holds a request of {length:,} tokens"
    else:
        title += ", by their KV cache; --gpu-spec gives the figures for estimates"
    table = [heads]
    unlisted = [given] if given and given not in layouts and not given.rank.shortage else []
    for each in (*layouts, *unlisted):
        flags = each.flags + (" (given)" if each == given else "")
        cells = [flags, str(each.workers), _gigabytes(each.rank.weight_bytes), f"{each.cache_tokens:,}"]
        if speed := each.speed:
            cells += [f"{speed.lone_step_seconds * 1e3:.1f}", f"{speed.running:,}", f"{speed.step_seconds * 1e3:.1f}"]
            cells += [f"{speed.prefill_tokens_per_second:,.0f}", f"{speed.output_tokens_per_second:,.0f}"]
        table.append(cells + ["-"] * (len(heads) - len(cells)))
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [title + ":", *("  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table)]


def _assumptions(gpu: Gpu) -> list[str]:
    shares = estimates.WEIGHT_SHARES
    reads, flops = ("/".join(f"{pair[index]:.0%}" for pair in shares.values()) for index in (0, 1))
    return [
        "The speeds are estimates, fitted to one H200. Nothing has been timed across GPUs. They assume:",
        f"  {reads} of {gpu.terabytes_per_second:g} TB/s and {flops} of {gpu.teraflops:g} TFLOP/s for weights of "
        f"{'/'.join(map(str, shares))} bits, and {estimates.LAYER_SECONDS * 1e6:.0f} us more for each layer;",
        f"  {estimates.LINK_SHARE:.0%} of {gpu.link_gigabytes_per_second:g} GB/s among a node's {gpu.per_node} GPUs "
        f"and of {gpu.network_gigabytes_per_second:g} GB/s between nodes, after {estimates.LINK_SECONDS * 1e6:.0f} "
        f"and {estimates.NETWORK_SECONDS * 1e6:.0f} us for each collective;",
        f"  uniform routing, an even load, pipeline stages that are busy {estimates.STAGE_BUSY_SHARE:.0%} of the "
        "time, no drafts and no prefix hits.",
    ]


def _verdict(settings: Settings, problems: list[str]) -> list[str]:
    if not problems:
        return [f"{settings.model_path} can be served with these flags."]
    lines = [f"{settings.model_path} cannot be served with these flags:"]
    lines += ["  - " + " ".join(problem.split()) for problem in problems[:_MOST_PROBLEMS]]
    return lines + ([f"  --json lists all {len(problems)}."] if len(problems) > _MOST_PROBLEMS else [])


def _json(
    findings: Findings, problems: list[str], load: Load, given: Deployment | None, layouts: list[Deployment]
) -> str:
    def fields(each: Deployment) -> dict[str, object]:
        sizes = ("weight_bytes", "cache_bytes", "working_bytes", "max_sequence_length", "drafts")
        own = {"flags": each.flags, "workers": each.workers, "cache_tokens": each.cache_tokens}
        return own | {name: getattr(each.rank, name) for name in sizes} | {"speed": each.speed and each.speed._asdict()}

    model, (reasoning, calls) = findings.model, findings.parsers or (None, None)
    document = {
        "format_version": FORMAT_VERSION,
        "problems": problems,
        "model_type": model.spec.model_type,
        "weight_formats": model.weight_formats,
        "tensors": model.tensors,
        "reasoning_parser": reasoning or None,
        "tool_call_parser": calls or None,
        "draft_obstacle": model.draft_obstacle,
        "devices": model.devices,
        "load": load._asdict(),
        "given": given and fields(given),
        "layout_gpus": model.layout_gpus,
        "layouts": [fields(each) for each in layouts],
    }
    return msgspec.json.encode(document).decode()


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f}"
