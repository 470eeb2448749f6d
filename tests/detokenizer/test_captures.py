import base64
import random

import numpy as np
import pytest

from trunkline.common.rpc.worker_pb2 import Logprobs, Rows
from trunkline.detokenizer.captures import LogprobQueue, RowEncoder
from trunkline.router.log.sample import RowLog


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4"])
@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("joined_bytes", [0, 40, 10_000])
def test_rows_are_valid_base64_of_int32_after_every_piece(monkeypatch, dtype, width, joined_bytes):
    monkeypatch.setattr("trunkline.router.log.sample._JOINED_BYTES", joined_bytes)
    rng, limits = random.Random(0), np.iinfo(dtype)
    rows = np.random.default_rng(0).integers(limits.min, limits.max, (60, 1, width)).astype(dtype)
    encoder, log, added = RowEncoder(), RowLog(joins=True), 0
    while added < len(rows):
        run = rows[added : added + rng.randint(1, 7)]
        shape = {"row_shape": (1, width), "value_bytes": rows.itemsize}
        encoder.add(Rows(start=added, count=len(run), values=run.tobytes(), **shape))
        added += len(run)
        end = rng.randint(log.count, added)
        for piece in encoder.take(end):
            log.extend(piece)
        values = rows[:end].astype("<i4").tobytes()
        text = base64.b64encode(values)
        assert (log.count, b"".join(log.pieces()), log.tail) == (end, text, text[-4:])
        for count in (1, 9):
            assert log.last_rows(4 * width * count + 3) == values[-4 * width * count :]


def test_logprobs_past_the_cut_wait():
    queue = LogprobQueue()
    queue.add(Logprobs(start=5, chosen=[1, 2, 3], top_ids=range(6), top=range(6)))
    assert list(queue.take(5)) == []
    assert list(queue.take(7)) == [Logprobs(start=5, chosen=[1, 2], top_ids=range(4), top=range(4))]
    assert list(queue.take(9)) == [Logprobs(start=7, chosen=[3], top_ids=[4, 5], top=[4, 5])]
