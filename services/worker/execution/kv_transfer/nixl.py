"""A rank's NIXL agent. Other ranks can reach only its few staging buffers, and never the cache."""

import logging
import os
import socket
import time
import uuid
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.disaggregation import network_devices
from trunkline.worker.execution.kv_transfer.messages import NIXL_BUFFER_BYTES, NIXL_BUFFERS, NixlBuffer

_READ_SECONDS = 5
_POLL_SECONDS = 1e-4
_IDLE_MICROSECONDS = 100_000  # The progress thread sleeps this long, unless an event wakes it.


class NixlAgent:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self.buffers = torch.empty(NIXL_BUFFERS, NIXL_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._agent = _make_agent(network_devices(settings, self._gpu or 0))
        self._agent.register_memory(self.buffers)
        self._metadata = self._agent.get_agent_metadata()
        self._peers: dict[bytes, Any] = {}  # Their names, by their metadata.
        self._overdue: dict[int, Any] = {}  # By buffer: reads that timed out, but may yet write there.

    def place(self, staging: int) -> NixlBuffer:
        return NixlBuffer(self._metadata, self.buffers[staging].data_ptr(), self._gpu)

    def read(self, place: NixlBuffer, size: int) -> Tensor:
        """The data, which is valid until the next read."""
        agent, staging = self._agent, self._free_buffer()
        if place.agent_metadata not in self._peers:
            self._peers[place.agent_metadata] = agent.add_remote_agent(place.agent_metadata)
        buffer, memory = self.buffers[staging, :size], "DRAM" if place.gpu is None else "VRAM"
        try:
            theirs = agent.get_xfer_descs([(place.address, size, place.gpu or 0)], memory)
            ours, peer = agent.get_xfer_descs(buffer), self._peers[place.agent_metadata]
            handle = agent.initialize_xfer("READ", ours, theirs, peer)
            state, deadline = agent.transfer(handle), time.monotonic() + _READ_SECONDS
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                state = agent.check_xfer_state(handle)
            if state == "ERR":
                raise ConnectionError("NIXL could not read a piece")
        except Exception:
            del self._peers[place.agent_metadata]  # NIXL forgets a peer whose connection broke.
            raise
        if state == "PROC":
            self._overdue[staging] = handle
            raise TimeoutError(f"NIXL took more than {_READ_SECONDS} s to read a piece")
        handle.release()
        return buffer

    def _free_buffer(self) -> int:
        self._overdue = {staging: handle for staging, handle in self._overdue.items() if self._is_running(handle)}
        for staging in range(NIXL_BUFFERS):
            if staging not in self._overdue:
                return staging
        raise TimeoutError("too many of NIXL's reads have not ended")

    def _is_running(self, handle: Any) -> bool:
        try:
            return self._agent.check_xfer_state(handle) == "PROC"
        except Exception:  # Each of NIXL's errors is a class of its own.
            return False


def _make_agent(devices: list[str]) -> Any:
    if devices:  # UCX names an InfiniBand device with its port, and NIXL's own setting takes no other kind.
        interfaces = {name for _, name in socket.if_nameindex()}
        os.environ["UCX_NET_DEVICES"] = ",".join(d if ":" in d or d in interfaces else f"{d}:1" for d in devices)
    try:
        import nixl
    except ImportError as error:
        raise StartupError(
            f"--disaggregation-transfer-backend nixl needs the nixl extra (`pip install nixl`): {error}"
        ) from error
    logging.getLogger("nixl").setLevel(logging.WARNING)
    name = uuid.uuid4().hex
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    # The wrapper has no setting for the delay, and with its 0 the progress thread keeps a core busy.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
    agent.agent = nixl.nixlAgent(name, config)
    try:
        agent.create_backend("UCX")
    except Exception as error:
        raise StartupError(f"NIXL cannot start UCX; check --disaggregation-ib-device: {error}") from error
    return agent
