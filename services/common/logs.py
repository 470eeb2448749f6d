"""One log format for every process: text, or a JSON object on each line."""

import contextlib
import functools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

Fields = Mapping[str, object]  # In text they follow the message as `key=value`, and in JSON they are keys.

PROGRESS_SECONDS = 10.0

_PLAIN_WORD = re.compile(r"[\w./:@+{}-]+", re.ASCII)

logger = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    service, is_json = "", False

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if trace and self.is_json:
            fields, trace = {**fields, "exception": trace}, ""
        return self.line(record.created, record.levelname, record.getMessage(), fields) + (trace and f"\n{trace}")

    def line(self, created: float, level: str, message: str, fields: Fields) -> str:
        if self.is_json:
            moment = datetime.fromtimestamp(created, UTC).isoformat(timespec="milliseconds")
            return json.dumps({"time": moment, "level": level, "service": self.service, "message": message, **fields})
        values = [_as_word(value) if type(value) is str else value for value in fields.values()]
        return _template(*fields) % (_local_time(int(created)), level, self.service, message, *values)


formatter = _Formatter()


def configure(service_name: str, level: str, log_format: str = "text") -> None:
    """Logs to stderr: trunkline's own lines from `level` up, and other libraries' only from warnings up."""
    threshold, handler = logging.getLevelNamesMapping()[level.upper()], logging.StreamHandler()
    formatter.service, formatter.is_json = service_name, log_format == "json"
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(formatter.is_json)
    if formatter.is_json:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They go to stderr too.
    for name in ("trunkline", "__main__"):
        logging.getLogger(name).setLevel(threshold)


def write_to(stream: Any) -> None:
    """Replaces stderr as the stream of the handler that `configure` made."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(stream)


@contextlib.contextmanager
def progress(activity: str, done_so_far: Callable[[], str] = str) -> Iterator[None]:
    """Logs a line at intervals for as long as the block runs. A quick block logs nothing."""
    began, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            parts = done_so_far(), f"{time.monotonic() - began:.0f} s"
            logger.info("%s: %s", activity, ", ".join(filter(None, parts)))

    threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@functools.lru_cache(256)
def _as_word(text: str) -> str:
    """Quoting keeps a client's text from passing for another field or another line."""
    return text if _PLAIN_WORD.fullmatch(text) else repr(text)


@functools.lru_cache(256)
def _template(*keys: str) -> str:
    return "%s %s %s: %s" + "".join(f" {key}=%s" for key in keys)


@functools.lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
