"""The matrix's cells, and their table."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from trunkline.cli.bench import report
from trunkline.cli.bench.floors import Floors
from trunkline.cli.bench.matrix.models import Variant

_REFERENCE = "torch"
_LISTED_KERNELS = 5


@dataclass
class Cell:
    phase: str  # "decode" is one step at that context, and "prefill" one whole prompt of that length.
    batch: int
    tokens: int
    floor_seconds: float | None = None
    seconds: float | None = None
    share_of_floor: float | None = None
    distinct_experts: float | None = None
    uniform_distinct_experts: float | None = None
    kernel_seconds: dict[str, float] = field(default_factory=dict)  # With --profile, the costliest first.
    error: str | None = None

    @property
    def is_pending(self) -> bool:
        return self.seconds is None and self.error is None

    @property
    def name(self) -> str:
        return f"decode {self.batch} x {self.tokens:,}" if self.phase == "decode" else f"prefill {self.tokens:,}"

    def record(self, answer: dict[str, Any], floors: Floors) -> None:
        if self.phase == "decode":
            self.floor_seconds = floors.decode_step_seconds(self.batch, self.tokens)
        else:
            self.floor_seconds = floors.prefill_seconds(self.batch, self.tokens)
        self.seconds, self.error = answer.get("seconds"), answer.get("error")
        self.kernel_seconds = answer.get("kernel_seconds", {})
        if self.seconds and self.floor_seconds:
            self.share_of_floor = self.floor_seconds / self.seconds
        if experts := answer.get("distinct_experts"):
            self.distinct_experts = experts
            self.uniform_distinct_experts = floors.model.uniform_distinct_experts(self.batch)


@dataclass
class ModelResult:
    family: str
    format: str
    cache: str
    layers: int
    cells: list[Cell]
    requested_kernels: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    reference_ops: list[str] = field(default_factory=list)  # Those that run on torch at some shape.
    error: str | None = None  # Why the model did not start.

    @property
    def variant(self) -> Variant:
        return Variant(self.family, self.format, self.cache)

    @property
    def label(self) -> str:
        return self.variant.label + (f" with {_listed(self.requested_kernels)}" if self.requested_kernels else "")

    def note_kernels(self, kernels: dict[str, str]) -> None:
        self.kernels = kernels
        self.reference_ops = [op for op, names in kernels.items() if _REFERENCE in names.split("+")]


def summary(results: list[ModelResult]) -> str:
    """The cells, worst first. Then each model's kernels, and what failed."""
    cells = [(result, cell) for result in results for cell in result.cells]
    timed = sorted((pair for pair in cells if pair[1].seconds), key=lambda pair: pair[1].share_of_floor or 0)
    headings = "Model", "Cell", "µs", "Floor µs", "Share of floor", "Distinct experts (uniform)", "Ops on torch"
    parts = [report.markdown([list(column) for column in zip(headings, *(_row(*each) for each in timed), strict=True)])]
    if len({result.variant for result in results}) < len(results):
        parts.append(_comparison(results))
    kernels = [f"{result.label}: {_listed(result.kernels)}" for result in results if result.kernels]
    failures = [f"{result.label}: {result.error}" for result in results if result.error]
    failures += [f"{result.label}, {cell.name}: {cell.error}" for result, cell in cells if cell.error]
    profiles = [f"{result.label}, {cell.name}: {_costliest(cell)}" for result, cell in timed if cell.kernel_seconds]
    sections = ("Kernels", kernels), ("Costliest kernels, in µs", profiles), ("Failed", failures)
    return "\n\n".join(parts + ["\n- ".join([f"{title}:", *lines]) for title, lines in sections if lines])


def _listed(kernels: dict[str, str]) -> str:
    return ", ".join(f"{op}={name}" for op, name in kernels.items())


def _costliest(cell: Cell) -> str:
    kernels = itertools.islice(cell.kernel_seconds.items(), _LISTED_KERNELS)
    return "; ".join(f"{name} {seconds * 1e6:,.0f}" for name, seconds in kernels)


def _comparison(results: list[ModelResult]) -> str:
    """A column for each `--kernels`: microseconds, and the speed beside the first column's."""
    models = [list(runs) for _, runs in itertools.groupby(results, lambda result: result.variant)]
    rows = [["Model", "Cell", *(f"µs, {_listed(run.requested_kernels) or 'default'}" for run in models[0])]]
    for runs in models:
        for cells in zip(*(run.cells for run in runs), strict=True):
            rows.append([runs[0].variant.label, cells[0].name, *(_beside(cell, cells[0]) for cell in cells)])
    return report.markdown([list(column) for column in zip(*rows, strict=True)])


def _beside(cell: Cell, first: Cell) -> str:
    if not cell.seconds:
        return "-"
    ratio = f" ({first.seconds / cell.seconds:.2f}x)" if first.seconds and cell is not first else ""
    return f"{cell.seconds * 1e6:,.0f}{ratio}"


def _row(result: ModelResult, cell: Cell) -> list[str]:
    experts = f"{cell.distinct_experts:.1f} ({cell.uniform_distinct_experts:.1f})" if cell.distinct_experts else "-"
    times = (f"{(seconds or 0) * 1e6:,.0f}" for seconds in (cell.seconds, cell.floor_seconds))
    return [
        result.label,
        cell.name,
        *times,
        f"{cell.share_of_floor:.0%}",
        experts,
        " ".join(result.reference_ops) or "-",
    ]
