import json
import logging
import subprocess
import sys

from tests.support.servers import eventually
from trunkline.common import logs

HOSTILE = "a b=1\n2027-01-01 ERROR \x1b[31m\u2028日本"
PROGRAM = f"""
import logging, sys, warnings
from trunkline.common import logs
logs.configure("router", "info", sys.argv[1])
logger = logging.getLogger("trunkline.any")
fields = {{"id": {HOSTILE!r}, "route": "/v1/x", "status": 200, "empty": ""}}
for level in (logging.INFO, logging.DEBUG):
    logger.log(level, "100% done", extra={{"fields": fields}})
if sys.argv[1] == "json":
    warnings.warn("a library's warning")
    logger.error("failed", exc_info=ValueError("two\\nlines"))
"""


def lines_in(log_format):
    run = subprocess.run([sys.executable, "-c", PROGRAM, log_format], capture_output=True, text=True, check=True)
    return run.stderr.splitlines()


def test_a_clients_text_stays_one_field_of_one_line():
    [line] = lines_in("text")
    assert line.endswith(f" INFO router: 100% done id={HOSTILE!r} route=/v1/x status=200 empty=''")


def test_every_line_is_json_on_request():
    request, warning, failure = map(json.loads, lines_in("json"))
    assert request.pop("time").endswith("+00:00")
    fields = {"id": HOSTILE, "route": "/v1/x", "status": 200, "empty": ""}
    assert request == {"level": "INFO", "service": "router", "message": "100% done", **fields}
    assert "a library's warning" in warning["message"] and failure["exception"] == "ValueError: two\nlines"


def test_only_a_long_block_reports_progress(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "trunkline")
    with logs.progress("Quick"):
        pass
    monkeypatch.setattr(logs, "PROGRESS_SECONDS", 0.01)
    with logs.progress("Loading", lambda: "3 of 4"):
        eventually(lambda: len(caplog.messages) > 1)
    assert all(message.startswith("Loading: 3 of 4, ") for message in caplog.messages)
