import json

from trunkline.worker.execution.profiler import IDLE, kernel_microseconds


def test_overlapping_kernels_and_gaps_add_up_to_the_traces_length(tmp_path):
    spans = [("norm", 100, 5), ("gemm", 102, 23), ("norm", 130, 4), ("gemm", 131, 10)]
    events = [{"cat": "kernel", "name": name, "ts": at, "dur": length, "args": {}} for name, at, length in spans]
    events.append({"cat": "cpu_op", "name": "launch", "ts": 0, "dur": 500})
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert [*kernel_microseconds(tmp_path / "trace.json").items()] == [("gemm", [20, 7]), ("norm", [5, 4]), (IDLE, [5])]
