"""The router's part of `return_indexer_topk`. tests/e2e/test_indexer_topk.py runs the whole path."""

import base64
from types import SimpleNamespace

import msgspec
import pytest

from trunkline.common.rpc.detokenizer_pb2 import EncodedRows
from trunkline.common.rpc.worker_pb2 import Rows
from trunkline.detokenizer.captures import RowEncoder
from trunkline.router.errors import RequestError
from trunkline.router.http.sliced_json import json_pieces
from trunkline.router.log import captures
from trunkline.router.log.sample import RowLog

MIB_ROW = {"indexer_topk": (3, 2**16)}  # As base64.


def sample(index=0, rows=0):
    logs, prompt = (
        {"indexer_topk": RowLog(joins=False)},
        SimpleNamespace(length=1, max_new_tokens=rows, captures={"indexer_topk": 0}),
    )
    return SimpleNamespace(index=index, captures=logs, reserved_captures=list(logs), prompt=prompt)


def test_rows_take_the_place_of_their_placeholders_and_of_no_text():
    samples, values = [sample(0), sample(1)], bytes(range(40))
    encoder = RowEncoder()
    for row in range(5):
        encoder.add(Rows(start=row, count=1, row_shape=(1, 2), value_bytes=4, values=values[8 * row :][:8]))
    for rows in encoder.take(5):
        samples[1].captures["indexer_topk"].extend(rows)
    samples[0].captures["routed_experts"], routes = RowLog(joins=True), base64.b64encode(values * 30_000)
    samples[0].captures["routed_experts"].extend(EncodedRows(count=30_000, base64=routes))
    places = [samples[0].captures["routed_experts"], *(each.captures["indexer_topk"] for each in samples)]
    text = "\x01"
    filled = msgspec.json.decode(b"".join(json_pieces([text, *places])))
    assert filled == [text, routes.decode(), "", base64.b64encode(values).decode()]


def test_the_budget_refuses_what_never_fits_and_defers_what_does_not_fit_now():
    budget = captures.CaptureBudget(10)
    for _ in range(2):
        with budget.reserved([sample(rows=3), sample(rows=3)], MIB_ROW):
            for rows, status in ((11, 400), (5, 503)):
                with pytest.raises(RequestError) as refusal, budget.reserved([sample(rows=rows)], MIB_ROW):
                    pass
                assert refusal.value.status == status
            with budget.reserved([sample(rows=4)], MIB_ROW):
                pass
