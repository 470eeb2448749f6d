"""One log format for every process: text, or a JSON object on each line."""

import contextlib
import functools
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

PROGRESS_SECONDS = 10.0

_PLAIN_WORD = re.compile(r"[\w./:@+{}-]+", re.ASCII)

logger = logging.getLogger(__name__)


def configure(service_name: str, level: str, log_format: str = "text") -> None:
    """Logs to stderr: trunkline's own lines from `level` up, and other libraries' only from warnings up."""
    threshold, handler = logging.getLevelNamesMapping()[level.upper()], logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if log_format == "json" else _TextFormatter)(service_name))
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(log_format == "json")
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # No format shows them.
    for name in ("trunkline", "__main__"):
        logging.getLogger(name).setLevel(threshold)


def log_fields(target: logging.Logger, level: int, message: str, fields: Mapping[str, object]) -> None:
    """Logs a message with `key=value` pairs, which in JSON are keys of the line's object."""
    if target.isEnabledFor(level):
        record = logging.LogRecord(target.name, level, "", 0, message, None, None)  # Skips the search for the caller.
        record.fields = fields
        target.handle(record)


@contextlib.contextmanager
def progress(activity: str, done_so_far: Callable[[], str] = str) -> Iterator[None]:
    """Logs a line at intervals for as long as the block runs. A quick block logs nothing."""
    began, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            logger.info(
                "%s: %s", activity, ", ".join(filter(None, [done_so_far(), f"{time.monotonic() - began:.0f} s"]))
            )

    threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class _Formatter(logging.Formatter):
    def __init__(self, service_name: str) -> None:
        super().__init__()
        self._service = service_name


class _TextFormatter(_Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [f"{_local_time(int(record.created))} {record.levelname} {self._service}: {record.message}"]
        for key, value in getattr(record, "fields", {}).items():
            # Quoting keeps a client's text from passing for another field or another line.
            is_plain = not isinstance(value, str) or _PLAIN_WORD.fullmatch(value)
            words.append(f"{key}={value}" if is_plain else f"{key}={value!r}")
        return " ".join(words)


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


@functools.lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
