import sys

import pytest
import torch

from trunkline.cli.preflight import check_worker_flags
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.disaggregation import network_devices
from trunkline.worker.execution.kv_transfer.copier import KVCopier

DECODE = {"disaggregation_mode": "decode", "redis_url": "redis://unused"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"redis_url": None}, "--redis-url"),
        ({"nnodes": 2, "tp_size": 2, "dist_init_addr": "node0:5000"}, "one node"),
        ({"disable_radix_cache": True}, "prefix cache"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause):
    with pytest.raises(StartupError, match=cause):
        check_worker_flags(Settings(**DECODE | flags))


def test_stand_ins_are_named(caplog):
    check_worker_flags(Settings(**DECODE, disaggregation_transfer_backend="mooncake", disaggregation_bootstrap_port=1))
    assert "gRPC is used" in caplog.text and "--port is used" in caplog.text


def test_network_devices():
    def devices(text, gpu=1):
        return network_devices(Settings(disaggregation_ib_device=text), gpu)

    assert devices(None) == [] and devices("a, b") == devices('{"0": "c", "1": "a,b"}') == ["a", "b"]
    for bad in ('{"0": "c"}', '{"1": 5}', "{"):
        with pytest.raises(StartupError, match="--disaggregation-ib-device"):
            devices(bad)


def test_nixl_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(StartupError, match=r"the nixl extra.*pip install nixl"):
        KVCopier(Settings(**DECODE, disaggregation_transfer_backend="nixl"), torch.device("cpu"))
