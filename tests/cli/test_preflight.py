import sysconfig

import pytest

from trunkline.cli import preflight
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("content", [b"", b'{"model_type": "llama",}', b"[1]", b"\xff\x00\xfe"])
def test_a_malformed_config_is_named_before_any_service_starts(tmp_path, content, weights):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json (is not JSON|does not hold a JSON object)"):
        preflight.fetch_files(Settings(model_path=str(tmp_path)), weights=weights)


@pytest.fixture(params=["a compiler", "Python.h"])
def lacking(request, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    if request.param == "Python.h":
        monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    else:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", "")


def test_what_triton_lacks_stops_a_start_on_a_gpu(lacking, monkeypatch):
    with pytest.raises(StartupError, match=r"Triton needs a C compiler and Python\.h"):
        preflight.check_worker_flags(Settings(model_path="a/b", device="cuda"))
    monkeypatch.setattr(preflight, "_has_gpu", lambda: True)
    with pytest.raises(StartupError, match="Triton needs"):
        preflight.check_worker_flags(Settings(model_path="a/b"))
    preflight.check_worker_flags(Settings(model_path="a/b", device="cpu"))
    monkeypatch.setattr(preflight, "_has_gpu", lambda: False)
    preflight.check_worker_flags(Settings(model_path="a/b"))
