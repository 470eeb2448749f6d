"""A trainer in a process of its own. It makes its group with torch's own helper, as RL frameworks do.

with Trainer() as trainer:
    trainer.join(router)
    trainer.send(folder, weight_version="2")
"""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

from safetensors.torch import load_file

GROUP = "policy"


def headers_of(folder, names=None):
    tensors = load_file(Path(folder) / "model.safetensors")
    names = list(tensors) if names is None else names
    dtypes, shapes = [str(tensors[name].dtype) for name in names], [list(tensors[name].shape) for name in names]
    return {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": GROUP}


class Trainer:
    def __init__(self, backend="gloo"):
        """The process is started early, since importing torch takes a while."""
        self._backend = backend
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # NCCL lets it share a GPU with a worker if it passes for another host.
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "NCCL_HOSTID": "trainer"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.communicate()

    def join(self, router):
        self._router, size = router, 1 + router.http.get("/server_info").json()["weight_update_ranks"]
        self._order(size=size)
        port = int(self._process.stdout.readline())
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
        return router.post("/init_weights_update_group", **place, group_name=GROUP, backend=self._backend)

    def send(self, folder, names=None, **fields):
        """The router's response."""
        headers = headers_of(folder, names)
        self.broadcast(folder, headers["names"], fields.get("load_format") == "flattened_bucket")
        return self._router.http.post("/update_weights_from_distributed", json=headers | fields)

    def broadcast(self, folder, names, is_flattened=False):
        self._order(file=str(Path(folder) / "model.safetensors"), names=names, is_flattened=is_flattened)

    def _order(self, **order):
        print(json.dumps(order), file=self._process.stdin, flush=True)


def _train(backend):
    import torch
    import torch.distributed as dist
    from torch.distributed import distributed_c10d

    device, timeout = (
        torch.device("cuda", torch.cuda.device_count() - 1) if backend == "nccl" else "cpu",
        timedelta(0, 90),
    )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = None
    for order in map(json.loads, sys.stdin):
        if "size" not in order:
            tensors = load_file(order["file"])
            sent = [tensors[name] for name in order["names"]]
            if order["is_flattened"]:
                sent = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in sent])]
            for tensor in sent:
                dist.broadcast(tensor.to(device), 0, group=group)
            continue
        if group:
            dist.destroy_process_group(group)
        listener, size = socket.create_server(("127.0.0.1", 0)), order["size"]
        print(port := listener.getsockname()[1], flush=True)
        store = dist.TCPStore("127.0.0.1", port, size, True, timeout, master_listen_fd=listener.detach())
        group, _ = distributed_c10d._new_process_group_helper(
            size, 0, [], dist.Backend(backend), dist.PrefixStore(GROUP, store), group_name=GROUP, timeout=timeout
        )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}


if __name__ == "__main__":
    _train(*sys.argv[1:])
