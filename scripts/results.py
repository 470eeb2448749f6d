"""Reads the results of `trunkline bench` that are kept in docs/results/MODEL/, with SGLang's in a subfolder."""

import json
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
COMPARED_MODELS = ("Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "Qwen3-Next-80B-A3B-Instruct-FP8")
BATCHES = (1, 8, 32, 128)
ENGINES = {"trunkline": ".", "SGLang": "sglang"}
DECODE, PREFILL, REQUESTS = "decode_tokens_per_second", "prefill_tokens_per_second", "requests_per_second"

Row = dict[str, Any]  # A workload's sizes and its median figures, with those at the floor under "floor".


def rows(model: str, name: str, engine: str = "trunkline", **sizes: int) -> list[Row]:
    """Of the files that match `name`, the results whose workload has these sizes."""
    files = sorted((DOCS / "results" / model / ENGINES[engine]).glob(f"{name}.json"))
    results = [result for file in files for result in json.loads(file.read_text())["results"]]
    found = [result["workload"] | result["median"] | {"floor": result["floor"]} for result in results]
    return [row for row in found if row.items() >= sizes.items()]


def row(model: str, name: str, engine: str = "trunkline", **sizes: int) -> Row:
    [only] = rows(model, name, engine, **sizes)
    return only


def batches(model: str, engine: str = "trunkline") -> list[Row]:
    return [row(model, "batch", engine, requests=size) for size in BATCHES]


def best_prefill(model: str, engine: str = "trunkline") -> float:
    return max(each.get(PREFILL, 0) for each in rows(model, "batch", engine))
