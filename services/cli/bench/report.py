"""A benchmark's results, and their table."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import msgspec

from trunkline.cli.bench.workloads import Figures, Workload
from trunkline.cli.errors import CommandError

FORMAT_VERSION = 1

_HEADINGS = {
    "prefill_tokens_per_second": "Prefill tok/s",
    "decode_tokens_per_second": "Decode tok/s",
    "total_seconds": "Total s",
    "requests_per_second": "Requests/s",
    "output_tokens_per_second": "Output tok/s",
    "cached_percent": "Cached %",
    "longest_gap_ms": "Longest gap ms",
    "first_token_ms": "First token ms",
    "ms_per_token": "ms per token",
    "median_first_token_ms": "TTFT median",
    "p99_first_token_ms": "TTFT p99",
    "median_gap_ms": "ITL median",
    "p99_gap_ms": "ITL p99",
    "ms_per_step": "ms per step",
    "distinct_experts": "Distinct experts",
    "buffer_hit_percent": "Buffer hits %",
}


@dataclass(frozen=True)
class Result:
    workload: Workload
    median: Figures
    floor: Figures
    runs: list[Figures]


def medians(runs: list[Figures]) -> Figures:
    columns = {name: [value for run in runs if (value := run[name]) is not None] for name in runs[0]}
    return {name: median(values) if values else None for name, values in columns.items()}


def table(results: list[Result]) -> str:
    """In Markdown, with each floor, and the uniform figure for the experts, in brackets."""
    columns = [[results[0].workload.label[0], *(str(result.workload.label[1]) for result in results)]]
    for name, heading in _HEADINGS.items():
        if all(result.median.get(name) is None for result in results):
            continue
        if name == "distinct_experts":
            label, references = "uniform", [result.median["uniform_distinct_experts"] for result in results]
        else:
            label, references = "floor", [result.floor.get(name) for result in results]
        cells = [
            format_figure(result.median[name], reference) for result, reference in zip(results, references, strict=True)
        ]
        columns.append([f"{heading} ({label})" if any(references) else heading, *cells])
    return markdown(columns)


def markdown(columns: list[list[str]]) -> str:
    padded = []
    for heading, *cells in columns:
        width = max(map(len, (heading, *cells)))
        padded.append([heading.rjust(width), "-" * (width - 1) + ":", *(cell.rjust(width) for cell in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def write_json(fields: dict[str, object], file: str | None) -> None:
    document = msgspec.json.encode({"format_version": FORMAT_VERSION, **fields}).decode()
    if not file:
        print(f"\n{document}")
        return
    try:
        Path(file).write_text(document + "\n", encoding="utf-8")
    except OSError as error:
        print(f"\n{document}")  # So that a long measurement is not lost.
        raise CommandError(f"cannot write {file}: {error.strerror}") from error


def checkout_commit() -> str | None:
    """None unless trunkline runs from a git checkout."""
    root = Path(__file__).resolve().parents[3]
    if not (root / ".git").exists():
        return None
    return subprocess.check_output(
        ["git", "-C", root, "describe", "--always", "--dirty", "--exclude=*"], text=True
    ).strip()


def one_line(workload: Workload, figures: Figures) -> str:
    shown = (f"{heading} {_number(figures[name])}" for name, heading in _HEADINGS.items() if figures.get(name))
    return "{} {}: {}".format(*workload.label, ", ".join(shown))


def format_figure(value: float | None, reference: float | None = None) -> str:
    return _number(value) if reference is None else f"{_number(value)} ({_number(reference)})"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
