"""Rewrites each table that follows a `<!-- results: NAME -->` line in the docs, from docs/results/."""

import json
import re
from collections.abc import Iterable, Iterator

from scripts.estimate_error import error_table
from scripts.results import (
    BATCHES,
    COMPARED_MODELS,
    DECODE,
    DOCS,
    ENGINES,
    PREFILL,
    REQUESTS,
    Row,
    batches,
    best_prefill,
    row,
    rows,
)
from trunkline.cli.bench.report import format_figure

PAGES = (DOCS / "performance.md", DOCS.parent / "README.md")
FP8 = "Qwen3-30B-A3B-FP8"
DECODE_HEADINGS = [f"Decode tok/s, batch {BATCHES[0]}", *map(str, BATCHES[1:])]
LATENCIES = {
    "median_first_token_ms": "TTFT ms, median",
    "p99_first_token_ms": "p99",
    "median_gap_ms": "ITL ms, median",
    "p99_gap_ms": "p99",
}
# A label, the results' files, the sizes of one workload among them, and one of its figures.
TRAFFIC = [
    ("`agent` with 48 conversations, which outgrow the GPU: req/s", "agent*", {"conversations": 48}, REQUESTS),
    ("`groups`, 16 samples of each of 8 prompts: decode tok/s", "groups", {}, DECODE),
    ("`stall`, beside a prompt of 32,000 tokens: longest gap, ms", "stall", {}, "longest_gap_ms"),
    ("`stall`: that prompt's first token, ms", "stall", {}, "first_token_ms"),
    ("`agent` with 24 conversations, which fit: req/s", "agent*", {"conversations": 24}, REQUESTS),
    ("1 prompt of 32,000 tokens: prefill tok/s", "batch-32k", {"requests": 1}, PREFILL),
    ("1 prompt of 32,000 tokens: decode tok/s", "batch-32k", {"requests": 1}, DECODE),
    ("8 prompts of 32,000 tokens: decode tok/s", "batch-32k", {"requests": 8}, DECODE),
    ("256 prompts of 512 tokens, 160 out: decode tok/s", "batch-256", {}, DECODE),
]
SERVED = "`serving`, req/s"
# A feature, a workload, the results' files with the feature and without, and the figure.
FEATURES = [
    ("[Deterministic mode](determinism.md)", SERVED, "deterministic-serving", "serving", REQUESTS),
    ("", "1 x 32,000 tokens, decode tok/s", "deterministic-32k", "batch-32k", DECODE),
    ("", "1 x 32,000 tokens, prefill tok/s", "deterministic-32k", "batch-32k", PREFILL),
    ("[LoRA](lora.md) on, with no adapter loaded", SERVED, "lora-none", "serving", REQUESTS),
    ("Eight adapters of rank 16 on attention", SERVED, "lora-attention", "serving", REQUESTS),
    ("On the experts too", SERVED, "lora-experts", "serving", REQUESTS),
]

Table = Iterable[list[object]]  # The headings, and then the rows.


def with_floor(result: Row, figure: str) -> str:
    return format_figure(result[figure], result["floor"].get(figure))


def beside_sglang() -> Table:
    serving = {REQUESTS: "Serving req/s", "first_token_ms": "First token ms", "ms_per_token": "ms per token"}
    yield ["Model", "Engine", *DECODE_HEADINGS, "Total s, batch 128", "Best prefill tok/s", *serving.values()]
    for model in COMPARED_MODELS:
        for engine in ENGINES:
            results, served = batches(model, engine), row(model, "serving", engine)
            figures = [*(each[DECODE] for each in results), results[-1]["total_seconds"], best_prefill(model, engine)]
            yield [model if engine == "trunkline" else "", engine, *figures, *map(served.get, serving)]
        floors = [each["floor"][DECODE] for each in batches(model)]
        yield ["", "the floor", *floors, "", "", "", "", row(model, "serving")["floor"]["ms_per_token"]]


def headline() -> Table:
    yield ["Model", "Decode tok/s, batch 1", "Batch 128", "Prefill tok/s", "Serving req/s"]
    for model in COMPARED_MODELS:
        ours, theirs = (
            [
                *(row(model, "batch", engine, requests=size)[DECODE] for size in (1, 128)),
                best_prefill(model, engine),
                row(model, "serving", engine)[REQUESTS],
            ]
            for engine in ENGINES
        )
        yield [model, *map(format_figure, ours, theirs)]


def traffic(count: int = len(TRAFFIC)) -> Table:
    yield [FP8, *ENGINES]
    for label, files, sizes, figure in TRAFFIC[:count]:
        yield [label, *(row(FP8, files, engine, **sizes)[figure] for engine in ENGINES)]


def agents() -> Table:
    yield ["Model", "Conversations", "Requests/s", "Cached %", *LATENCIES.values()]
    for model in COMPARED_MODELS:
        for each in rows(model, "agent*"):
            yield [model, *map(each.get, ("conversations", REQUESTS, "cached_percent", *LATENCIES))]


def groups() -> Table:
    yield ["Prompts", "Samples of each", "Prompt tokens", "That all prompts share", "Decode tok/s", *LATENCIES.values()]
    for each in rows(FP8, "groups*"):
        samples = each["requests"] // each["groups"]
        yield [each["groups"], samples, *map(each.get, ("input_len", "root_len", DECODE, *LATENCIES))]


def other_models() -> Table:
    yield ["Model", *DECODE_HEADINGS, "Best prefill tok/s"]
    for model in ("Qwen3-30B-A3B-INT4", "Qwen3-30B-A3B-NVFP4", "gpt-oss-20b", "Qwen3.5-27B"):
        cells = {each.get("requests"): with_floor(each, DECODE) for each in rows(model, "batch") if DECODE in each}
        yield [model, *(cells.get(size, "") for size in BATCHES), best_prefill(model)]


def triton_versions() -> Table:
    yield ["Model", "Decode tok/s, batch 1", "Batch 128", "Prefill tok/s, largest batch"]
    for file in sorted((DOCS / "results").glob("*/triton-3.9.json"), reverse=True):
        model = file.parent.name
        usual = "fp8-cache" if model.endswith("NVFP4") else "batch"
        pairs = [
            (each, row(model, usual, requests=each["requests"], input_len=each["input_len"]))
            for each in rows(model, file.stem)
        ]
        decodes = [format_figure(new[DECODE], old[DECODE]) for new, old in pairs]
        yield [model, *[*decodes, ""][:2], format_figure(*(each[PREFILL] for each in pairs[-1]))]


def sizes(model: str, files: str) -> Table:
    yield ["`--batch-size`", "`--input-len`", "`--output-len`", "Decode tok/s", "Prefill tok/s"]
    for each in rows(model, files):
        yield [each["requests"], each["input_len"], each["output_len"], with_floor(each, DECODE), each.get(PREFILL, "")]


def feature_costs() -> Table:
    yield ["Feature", "Workload", "With it", "Without", "Loss"]
    for feature, workload, file, plain_file, figure in FEATURES:
        own = row(FP8, file)
        plain = row(FP8, plain_file, requests=own["requests"])
        yield [feature, workload, own[figure], plain[figure], f"{1 - own[figure] / plain[figure]:.1%}"]


def hisparse() -> Table:
    yield ["Batch", "Decode tok/s", "Without HiSparse", "Buffer hits %", "Prefill tok/s", "Without HiSparse"]
    for each in rows("DeepSeek-V3.2", "hisparse"):
        [plain] = rows("DeepSeek-V3.2", "batch", requests=each["requests"]) or [dict.fromkeys(each, "")]
        yield [each["requests"], each[DECODE], plain[DECODE], each["buffer_hit_percent"], each[PREFILL], plain[PREFILL]]


def newest_families() -> Table:
    contexts = 1024, 4096, 65536
    yield ["Model", *(f"Batch 64 x {each:,}" for each in contexts), "Batch 1 x 4,096", "Its time at 65,536"]
    for result in json.loads((DOCS / "results" / "matrix-newest.json").read_text())["results"]:
        cells = {(cell["batch"], cell["tokens"]): cell for cell in result["cells"] if cell["phase"] == "decode"}
        shares = (cells[size]["share_of_floor"] for size in (*((64, each) for each in contexts), (1, 4096)))
        growth = cells[1, 65536]["seconds"] / cells[1, 4096]["seconds"]
        yield [f"`{result['family']}` {result['format']}", *(f"{each:.0%}" for each in shares), f"{growth:.2f}x"]


TABLES = {
    "beside-sglang": beside_sglang,
    "headline": headline,
    "traffic": traffic,
    "traffic-headline": lambda: traffic(3),
    "agents": agents,
    "groups": groups,
    "other-models": other_models,
    "deepseek-v4": lambda: sizes("DeepSeek-V4-Flash", "batch"),
    "triton": triton_versions,
    "fp8-cache": lambda: sizes(FP8, "fp8-cache*"),
    "feature-costs": feature_costs,
    "hisparse": hisparse,
    "newest-families": newest_families,
    "planner": error_table,
}


def markdown(table: Table) -> Iterator[str]:
    def text(cell: object) -> str:
        return format_figure(cell) if isinstance(cell, float) else f"{cell:,}" if isinstance(cell, int) else str(cell)

    headings, *lines = ([text(cell) for cell in line] for line in table)
    yield f"| {' | '.join(headings)} |\n"
    yield "|" + "".join("--:|" if cell[:1].isdigit() else "---|" for cell in lines[0]) + "\n"
    yield from (f"| {' | '.join(line)} |\n" for line in lines)


def with_tables(page: str) -> str:
    marked = re.compile(r"^(<!-- results: (\S+) -->\n)(?:\|.*\n)*", re.MULTILINE)
    return marked.sub(lambda match: match[1] + "".join(markdown(TABLES[match[2]]())), page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
