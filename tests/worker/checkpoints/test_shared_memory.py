import os

import torch

from trunkline.offline.bucket import Bucket
from trunkline.worker.checkpoints.shared_memory import map_host_memory


def test_a_descriptor_that_is_replaced_after_its_check_gives_no_other_file(tmp_path, monkeypatch):
    (bucket := Bucket(256)).add("a", torch.full((256,), 7, dtype=torch.uint8))
    memory, readlink = bucket.take()["memory"], os.readlink
    (tmp_path / "other").write_bytes(bytes(256))

    def replace_after(path):
        name = readlink(path)
        with open(tmp_path / "other") as other:
            os.dup2(other.fileno(), memory["descriptor"])
        return name

    monkeypatch.setattr(os, "readlink", replace_after)
    assert map_host_memory(**memory).tolist() == [7] * 256
