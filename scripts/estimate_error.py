"""How far the estimates of `trunkline check` are from the speeds in docs/results/, which one H200 gave."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from scripts.results import DECODE, PREFILL, REQUESTS, rows
from trunkline.cli.bench.floors import ModelShape
from trunkline.cli.check.estimates import Estimator, Load
from trunkline.cli.check.gpus import GPUS, planned_devices
from trunkline.common.settings import Settings
from trunkline.worker.inspection.model import inspect_model

CONFIGS = Path(__file__).parents[1] / "tests/support/configs"
SERVING = Load(32, 2048, 256)


@dataclass(frozen=True)
class Measured:
    model: str
    flags: dict[str, str] = field(default_factory=dict)
    is_fitted: bool = False  # Whether the estimator's constants were chosen to match these figures.
    files: str = "batch"


MEASURED = [
    Measured("Qwen3-30B-A3B", is_fitted=True),
    Measured("Qwen3-30B-A3B-FP8", is_fitted=True),
    Measured("Qwen3-30B-A3B-NVFP4", {"kv_cache_dtype": "bf16"}, is_fitted=True),
    Measured("Qwen3-Next-80B-A3B-Instruct-FP8"),
    Measured("Qwen3-30B-A3B-INT4"),
    Measured("gpt-oss-20b"),
    Measured("Qwen3.5-27B"),
    Measured("DeepSeek-V4-Flash", {"json_model_override_args": '{"num_hidden_layers": 24}'}),
    Measured("Qwen3-30B-A3B-FP8", {"kv_cache_dtype": "fp8_e4m3"}, files="fp8-cache*"),
]


def errors(measured: Measured) -> Iterator[list[float]]:
    """For decode, prefill and serving: each estimate over its measurement, less one."""
    settings = Settings(**measured.flags)  # type: ignore[arg-type]
    report = inspect_model(settings, CONFIGS / measured.model, None, planned_devices("H200", {}, 1), False)
    assert report.given
    estimator = Estimator(report.spec, ModelShape.of(report.spec), report.given, GPUS["H200"])
    results = rows(measured.model, measured.files)
    yield [
        each["requests"]
        / estimator.decode_seconds(each["requests"], each["input_len"] + each["output_len"] / 2)
        / speed
        - 1
        for each in results
        if (speed := each.get(DECODE))
    ]
    # The estimate leaves out a request's fixed costs, so it is compared only where a prefill takes many steps.
    long = [each for each in results if PREFILL in each and each.get("requests", 128) * each["input_len"] >= 32000]
    yield [
        estimator.prefill_tokens_per_second(each.get("requests", 128), each["input_len"]) / each[PREFILL] - 1
        for each in long
    ]
    serving, served = estimator.speed(SERVING, 1), [] if measured.flags else rows(measured.model, "serving")
    yield [serving.output_tokens_per_second / SERVING.output_len / each[REQUESTS] - 1 for each in served if serving]


def error_table() -> Iterator[list[object]]:
    yield ["Model", "Fitted", "Decode", "Prefill", "Serving"]
    for measured in MEASURED:
        name = measured.model + (", FP8 KV cache" if measured.flags.get("kv_cache_dtype") == "fp8_e4m3" else "")
        cells = [", ".join(f"{error:+.0%}" for error in each) for each in errors(measured)]
        yield [name, "yes" if measured.is_fitted else "no", *cells]
