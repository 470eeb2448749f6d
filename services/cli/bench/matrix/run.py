"""Runs the matrix. Each model has a process, so that a kernel's fault loses one cell and no more.

Starting a model is mostly compiling, so as many as fit in memory start together. They are then timed one at a time.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from trunkline.cli.bench import report
from trunkline.cli.bench.floors import Floors, ModelShape
from trunkline.cli.bench.matrix.cells import Cell, ModelResult, summary
from trunkline.cli.bench.matrix.models import CACHE_TYPES, variants
from trunkline.cli.check.child import call_in_child
from trunkline.cli.errors import CommandError
from trunkline.common.processes import child_command, exit_reason

_MODULE = "trunkline.worker.matrix_bench"
_CACHE_BYTES = 4 << 30  # Far more than a GPU's L2 cache holds.
_WORKING_BYTES = 5 << 30  # A process's CUDA context, activations and graphs.
_SPARE_TOKENS = 256  # For the tokens that a cell decodes.
_FP8_FORMATS, _FP8_SPEEDUP = ("fp8", "mxfp8"), 2


@dataclasses.dataclass
class _Job:
    result: ModelResult
    settings: dict[str, Any]
    floors: Floors
    options: dict[str, Any]  # For every cell.
    starts_alone: bool = False

    @property
    def memory_bytes(self) -> float:
        """Checking kernels and drawing random weights each take about as much again as the weights, for a moment."""
        return 2.5 * self.floors.model.weight_bytes + _CACHE_BYTES + _WORKING_BYTES


def run(arguments: argparse.Namespace) -> None:
    chosen = variants(arguments.families, arguments.formats, arguments.cache_types, arguments.all_combinations)
    if not chosen:
        raise CommandError("the default matrix has no such model; --all-combinations has every one")
    if arguments.top_p > 1:
        raise CommandError(f"--top-p must be at most 1, not {arguments.top_p:g}")
    device = call_in_child(f"{_MODULE}.describe_device", arguments.device, arguments.bandwidth, arguments.tflops)
    results = [
        ModelResult(*variant, layers=0, cells=_cells(arguments), requested_kernels=kernels)
        for variant in chosen
        for kernels in arguments.kernels
    ]
    names = "benchmark", "json_model_override_args", "top_k", "top_p"
    document = {name: getattr(arguments, name) for name in names} | device
    document |= {"commit": arguments.commit or report.checkout_commit(), "results": results}
    with tempfile.TemporaryDirectory() as folder:
        waiting = []
        for number, result in enumerate(results):
            try:
                waiting.append(_job(result, arguments, device, Path(folder, str(number))))
            except CommandError as error:
                result.error = str(error.__cause__ or error)
        while waiting:
            together = _take_fitting(waiting, device["free_bytes"], arguments.jobs)
            waiting += asyncio.run(_run_together(together, arguments.timeout))
            if arguments.output_file and waiting:  # So that a run which is cut short leaves what it has measured.
                report.write_json(document, arguments.output_file)
    print(summary(results))
    report.write_json(document, arguments.output_file)
    if failed := sum(cell.seconds is None for result in results for cell in result.cells):
        raise CommandError(f"{failed} of {sum(len(result.cells) for result in results)} cells failed")


def _cells(arguments: argparse.Namespace) -> list[Cell]:
    cells = [Cell("decode", batch, tokens) for tokens in arguments.context_len for batch in arguments.batch_size]
    cells += [Cell("prefill", 1, tokens) for tokens in arguments.input_len]
    return [cell for cell in cells if cell.phase in arguments.phases]


def _job(result: ModelResult, arguments: argparse.Namespace, device: dict[str, Any], folder: Path) -> _Job:
    context = max(cell.tokens for cell in result.cells) + _SPARE_TOKENS
    config = result.variant.config(context) | arguments.json_model_override_args
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shape, result.layers = ModelShape.load(str(folder)), config["num_hidden_layers"]
    if result.cache == "fp8":
        shape.cache_value_bytes = 1
    gemm_rate = device["tflops"] * (_FP8_SPEEDUP if result.format in _FP8_FORMATS and device["has_fp8"] else 1)
    settings = {
        "model_path": str(folder),
        "device": arguments.device,
        "kv_cache_dtype": CACHE_TYPES[result.cache],
        "kernels": json.dumps(result.requested_kernels),
        "context_length": context,
        "max_running_requests": max(cell.batch for cell in result.cells),
        "max_total_tokens": max(cell.batch * (cell.tokens + _SPARE_TOKENS) for cell in result.cells),
        "kv_cache_memory_bytes": _CACHE_BYTES,
    }
    floors = Floors(shape, device["bandwidth"], gemm_rate, device["tflops"])
    sampling = {"top_k": arguments.top_k, "top_p": arguments.top_p}
    return _Job(result, settings, floors, {"sampling": sampling, "profile": arguments.profile})


def _take_fitting(waiting: list[_Job], free_bytes: float, most: int) -> list[_Job]:
    taken = [waiting.pop(0)]
    for job in [] if taken[0].starts_alone else list(waiting):
        if len(taken) < most and not job.starts_alone and sum(j.memory_bytes for j in (*taken, job)) <= free_bytes:
            waiting.remove(job)
            taken.append(job)
    return taken


async def _run_together(jobs: list[_Job], timeout: float) -> list[_Job]:
    """Returns the jobs to start again."""
    print("Starting", "; ".join(job.result.label for job in jobs), file=sys.stderr)
    async with contextlib.AsyncExitStack() as stack:
        children = [await stack.enter_async_context(_Child(job.settings, timeout)) for job in jobs]
        starts = await asyncio.gather(*(child.ask() for child in children))
        for job, child, start in zip(jobs, children, starts, strict=True):
            if start.get("lacks_memory") and len(jobs) > 1:
                job.starts_alone = True
            elif "error" in start:
                job.result.error = start["error"]
            else:
                job.result.note_kernels(start["kernels"])
                await _time_cells(job, child)
    return [job for job in jobs if not job.result.error and any(cell.is_pending for cell in job.result.cells)]


async def _time_cells(job: _Job, child: "_Child") -> None:
    print("Timing", job.result.label, file=sys.stderr)
    for cell in job.result.cells:
        if cell.is_pending:
            sizes = {"phase": cell.phase, "batch": cell.batch, "tokens": cell.tokens}
            answer = await child.ask(sizes | job.options)
            cell.record(answer, job.floors)
            if answer.get("is_fatal"):
                break
    await child.stop()


class _Child:
    """A model's process. It prints a line of JSON when it has started, and one for each request."""

    def __init__(self, settings: dict[str, Any], timeout: float) -> None:
        self._command, self._timeout = child_command(_MODULE, json.dumps(settings)), timeout

    async def __aenter__(self) -> "_Child":
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(*self._command, stdin=pipe, stdout=pipe)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    async def ask(self, question: dict[str, Any] | None = None) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        if question:
            self._process.stdin.write(json.dumps(question).encode() + b"\n")
        try:
            line = await asyncio.wait_for(self._process.stdout.readline(), self._timeout)
        except TimeoutError:
            await self.stop()
            return {"error": f"it took more than --timeout {self._timeout:g}", "is_fatal": True}
        if not line:
            return {"error": f"its process {exit_reason(await self._process.wait())}", "is_fatal": True}
        return json.loads(line)

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
