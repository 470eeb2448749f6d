"""The matrix's cells, and their table."""

from dataclasses import dataclass, field
from typing import Any

from trunkline.cli.bench import report
from trunkline.cli.bench.floors import Floors
from trunkline.cli.bench.matrix.models import Variant

_REFERENCE = "torch"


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
    error: str | None = None

    @property
    def is_pending(self) -> bool:
        return self.seconds is None and self.error is None

    def record(self, answer: dict[str, Any], floors: Floors) -> None:
        if self.phase == "decode":
            self.floor_seconds = floors.decode_step_seconds(self.batch, self.tokens)
        else:
            self.floor_seconds = floors.prefill_seconds(self.batch, self.tokens)
        self.seconds, self.error = answer.get("seconds"), answer.get("error")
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
    kernels: dict[str, str] = field(default_factory=dict)
    reference_ops: list[str] = field(default_factory=list)  # Those that run on torch at some shape.
    error: str | None = None  # Why the model did not start.

    @property
    def variant(self) -> Variant:
        return Variant(self.family, self.format, self.cache)

    @property
    def label(self) -> str:
        return f"{self.family} {self.format}" + ", FP8 cache" * (self.cache == "fp8")

    def note_kernels(self, kernels: dict[str, str]) -> None:
        self.kernels = kernels
        self.reference_ops = [op for op, names in kernels.items() if _REFERENCE in names.split("+")]


def summary(results: list[ModelResult]) -> str:
    """The cells, worst first. Then each model's kernels, and what failed."""
    cells = [(result, cell) for result in results for cell in result.cells]
    timed = sorted((pair for pair in cells if pair[1].seconds), key=lambda pair: pair[1].share_of_floor or 0)
    headings = "Model", "Cell", "µs", "Floor µs", "Share of floor", "Distinct experts (uniform)", "Ops on torch"
    parts = [report.markdown([list(column) for column in zip(headings, *(_row(*each) for each in timed), strict=True)])]
    kernels = [
        f"{result.label}: {', '.join(f'{op}={name}' for op, name in result.kernels.items())}"
        for result in results
        if result.kernels
    ]
    failures = [f"{result.label}: {result.error}" for result in results if result.error]
    failures += [f"{result.label}, {_name(cell)}: {cell.error}" for result, cell in cells if cell.error]
    sections = ("Kernels", kernels), ("Failed", failures)
    return "\n\n".join(parts + ["\n- ".join([f"{title}:", *lines]) for title, lines in sections if lines])


def _name(cell: Cell) -> str:
    return f"decode {cell.batch} x {cell.tokens:,}" if cell.phase == "decode" else f"prefill {cell.tokens:,}"


def _row(result: ModelResult, cell: Cell) -> list[str]:
    experts = f"{cell.distinct_experts:.1f} ({cell.uniform_distinct_experts:.1f})" if cell.distinct_experts else "-"
    times = (f"{(seconds or 0) * 1e6:,.0f}" for seconds in (cell.seconds, cell.floor_seconds))
    return [
        result.label,
        _name(cell),
        *times,
        f"{cell.share_of_floor:.0%}",
        experts,
        " ".join(result.reference_ops) or "-",
    ]
