"""Prints how far the estimates of `trunkline check` are from speeds measured on one H200, as a Markdown table."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trunkline.cli.bench.floors import ModelShape
from trunkline.cli.check.estimates import Estimator, Load
from trunkline.cli.check.gpus import GPUS, planned_devices
from trunkline.common.settings import Settings
from trunkline.worker.inspection.model import inspect_model

CONFIGS = Path(__file__).parents[1] / "tests/support/configs"
SERVING = Load(32, 2048, 256)


class Measured(NamedTuple):
    """Tokens per second, by batch size, prompt length and output length. They come from docs/performance.md."""

    model: str
    flags: dict[str, str]
    is_fitted: bool  # Whether the estimator's constants were chosen to match these figures.
    decode: dict[tuple[int, int, int], float]
    prefill: dict[tuple[int, int], float]
    requests_per_second: float | None = None


def _batches(*speeds: float) -> dict[tuple[int, int, int], float]:
    return {(batch, 1024, 256): speed for batch, speed in zip((1, 8, 32, 128), speeds, strict=True)}


MEASURED = [
    Measured("Qwen3-30B-A3B", {}, True, _batches(411, 1119, 2275, 6692), {(128, 1024): 77725}, 7.00),
    Measured("Qwen3-30B-A3B-FP8", {}, True, _batches(528, 1732, 3771, 9922), {(128, 1024): 107597}, 10.85),
    Measured(
        "Qwen3-30B-A3B-NVFP4", {"kv_cache_dtype": "bf16"}, True, _batches(491, 2055, 4373, 8905), {(128, 1024): 47843}
    ),
    Measured("Qwen3-Next-80B-A3B-Instruct-FP8", {}, False, _batches(452, 1569, 2691, 5245), {(128, 1024): 72314}, 8.10),
    Measured("gpt-oss-20b", {}, False, _batches(573, 2382, 6324, 11330), {(128, 1024): 50305}),
    Measured(
        "DeepSeek-V4-Flash",
        {"json_model_override_args": '{"num_hidden_layers": 24}'},
        False,
        {(1, 4096, 128): 316, (1, 65536, 128): 298, (32, 8192, 256): 2053},
        {(1, 4096): 20189, (1, 65536): 19331, (32, 8192): 21822},
    ),
    Measured(
        "Qwen3-30B-A3B-FP8",
        {"kv_cache_dtype": "fp8_e4m3"},
        False,
        {(1, 1024, 256): 536, (32, 1024, 256): 3857, (1, 32000, 256): 428, (8, 32000, 256): 1056},
        {(32, 1024): 100773, (1, 32000): 31840, (8, 32000): 31750},
    ),
]


def errors(measured: Measured) -> Iterator[list[float]]:
    """For decode, prefill and serving: each estimate over its measurement, less one."""
    settings = Settings(**measured.flags)  # type: ignore[arg-type]
    report = inspect_model(settings, CONFIGS / measured.model, None, planned_devices("H200", {}, 1), False)
    assert report.given
    estimator = Estimator(report.spec, ModelShape.of(report.spec), report.given, GPUS["H200"])
    yield [
        batch / estimator.decode_seconds(batch, prompt + output / 2) / speed - 1
        for (batch, prompt, output), speed in measured.decode.items()
    ]
    yield [estimator.prefill_tokens_per_second(*shape) / speed - 1 for shape, speed in measured.prefill.items()]
    serving, rate = estimator.speed(SERVING, 1), measured.requests_per_second
    yield [serving.output_tokens_per_second / SERVING.output_len / rate - 1] if serving and rate else []


def main() -> None:
    print("| Model | Fitted | Decode | Prefill | Serving |\n|---|---|---|---|---|")
    for measured in MEASURED:
        name = measured.model + (", FP8 KV cache" if measured.flags.get("kv_cache_dtype") == "fp8_e4m3" else "")
        cells = [", ".join(f"{error:+.0%}" for error in each) for each in errors(measured)]
        print("|", " | ".join([name, "yes" if measured.is_fitted else "no", *cells]), "|")


if __name__ == "__main__":
    main()
