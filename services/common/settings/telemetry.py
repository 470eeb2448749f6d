"""Settings of logs and traces."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class TelemetrySettings:
    log_level: str = option("info", "The logging level.", choices=("debug", "info", "warning", "error"))
    log_format: str = option(
        "text", "`json` writes each line as an object.", choices=("text", "json"), aliases=("--log-requests-format",)
    )
    disable_log_requests: bool = option(
        False, "Log a finished request only if the server failed it.", services=("router",)
    )
    disable_log_stats: bool = option(False, "Log no lines of throughput, queue and cache use.", services=("router",))
    enable_trace: bool = option(False, "Export OpenTelemetry traces. Needs the `trace` extra.")
    otlp_traces_endpoint: str | None = option(
        None,
        "The collector: `host:port` for gRPC, or a URL ending in `/v1/traces` for HTTP. It turns tracing on. "
        "By default, OpenTelemetry's variables, or else `localhost:4317`.",
    )
