"""Times each implementation of all-reduce + residual add + RMSNorm on this machine's GPUs."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from trunkline.cli.bench import report
from trunkline.cli.errors import CommandError
from trunkline.common.processes import child_command

_RANK_MODULE = "trunkline.worker.allreduce_bench"


def run(arguments: argparse.Namespace) -> None:
    if arguments.tp_size < 2:
        raise CommandError("--tp-size must be at least 2")
    result = _measure(arguments)
    names = list(next(iter(result["seconds"].values())))
    columns = [["Tokens", *result["seconds"]]]
    for name in names:
        cells = (f"{row[name] * 1e6:,.1f}" if name in row else "-" for row in result["seconds"].values())
        columns.append([f"{name} µs", *cells])
    columns.append(["Fastest", *(min(row, key=row.get) for row in result["seconds"].values())])
    print(report.markdown(columns))
    inputs = {name: getattr(arguments, name) for name in ("benchmark", "tp_size", "hidden_size")}
    report.write_json(inputs | result, arguments.output_file)


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = {name: getattr(arguments, name) for name in ("tp_size", "enable_symm_mem", "gpu_id_step")}
    job = {"settings": settings, "width": arguments.hidden_size, "tokens": arguments.max_tokens}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(child_command(_RANK_MODULE, json.dumps(job | {"rank": rank, "folder": folder})))
            for rank in range(arguments.tp_size)
        ]
        try:
            while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if any(statuses):
            raise CommandError(f"rank {next(index for index, status in enumerate(statuses) if status)} failed")
        result = json.loads((Path(folder) / "result.json").read_text())
    if "error" in result:
        raise CommandError(result["error"])
    return result
