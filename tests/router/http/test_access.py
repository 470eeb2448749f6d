"""Keys, cross-site requests, and the secret and TLS of gRPC."""

import asyncio
from dataclasses import replace

import grpc
import httpx
import pytest

from tests.router.scripted import ADMIN_KEY, API_KEY, GRPC_SECRET, write_certificate
from trunkline.cli.main import build_parser
from trunkline.common.errors import StartupError
from trunkline.common.grpc_security import load_tls
from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc import worker_pb2
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.settings import Settings
from trunkline.common.settings.parsing import resolve

OPEN = {"/health", "/health_generate", "/ready", "/ping", "/metrics", "/status", "/status/{name}"}
ADMIN = {"/flush_cache", "/abort_request", "/start_profile", "/stop_profile", "/update_weight_version", "/set_traffic"}
ADMIN |= {f"/{verb}_generation" for verb in ("pause", "continue")} | {"/begin_weight_update", "/end_weight_update"}
ADMIN |= {f"/update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "shared_memory")}
ADMIN |= {f"/{verb}_weights_update_group" for verb in ("init", "destroy")}
ADMIN |= {f"/{verb}_memory_occupation" for verb in ("release", "resume")}
ADMIN |= {"/weights_checker", "/post_process_weights"}
ADMIN |= {f"{prefix}/{verb}_lora_adapter" for prefix in ("", "/v1") for verb in ("load", "unload")}


def test_every_route_takes_its_own_key_alone(scripted):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    assert paths.keys() > OPEN | ADMIN
    with httpx.Client(base_url=scripted.url, trust_env=False) as http:
        for path, method in [(each, method) for each in paths for method in paths[each]]:
            assert http.options(path).status_code == 204
            for key in (b"", b"wrong \xff", API_KEY.encode()[:-1], API_KEY.encode(), ADMIN_KEY.encode()):
                for headers in ({"authorization": (b"bearer " + key).strip()}, {"x-api-key": key}):
                    response = http.request(method, path, headers=headers)
                    is_let_in = path in OPEN or key == (ADMIN_KEY if path in ADMIN else API_KEY).encode()
                    assert (response.status_code != 401) == is_let_in, (path, headers)
                    assert is_let_in or response.json() == {"error": "Unauthorized"}


def test_secrets_are_not_shown(scripted):
    text = scripted.http.get("/server_info").text + scripted.http.get("/fleet").text
    assert "<redacted>" in text and not any(secret in text for secret in (API_KEY, ADMIN_KEY, GRPC_SECRET))


@pytest.mark.parametrize("path", ["/start_profile", "/stop_profile", "/pause_generation", "/update_weights_from_disk"])
def test_profiles_and_updates_are_forbidden_without_an_admin_key(server, path):
    response = server.http.post(path)
    assert response.status_code == 403 and "--admin-api-key" in response.text


def test_keys_come_from_sglangs_variable_too_and_cannot_be_empty():
    parse = build_parser().parse_args
    assert resolve(parse(["serve"]), {"SGLANG_ADMIN_API_KEY": "k"}).admin_api_key == "k"
    with pytest.raises(StartupError, match="--api-key must be"):
        resolve(parse(["serve", "--api-key", ""]), {})


def test_another_sites_page_cannot_act(server):
    def status(**headers):
        body = b'{"text": "a", "sampling_params": {"max_new_tokens": 0}}'
        return server.http.post(
            "/generate", content=body, headers={k.replace("_", "-"): v for k, v in headers.items()}
        ).status_code

    assert status() == status(origin=server.url) == status(origin="app://x", content_type="application/json") == 200
    assert status(origin="http://example.test") == status(origin="null", content_type="text/plain") == 403
    assert server.http.get("/flush_cache", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert "access-control-allow-origin" not in server.http.options("/generate", headers={"origin": "null"}).headers


def test_a_service_takes_only_callers_with_its_secret_and_a_certificate_that_it_trusts(scripted_fleet, tmp_path):
    [worker] = scripted_fleet.alive("worker")
    own_certificate, own_key = (str(scripted_fleet.model / name) for name in ("cert.pem", "key.pem"))
    right = Settings(grpc_secret=GRPC_SECRET, grpc_tls_cert=own_certificate, grpc_tls_key=own_key)
    certificate, key = write_certificate(tmp_path)

    async def codes(settings):
        async with open_channel(worker.address, settings) as channel:
            stub = WorkerStub(channel)
            code, lane = await stub.Describe(worker_pb2.DescribeWorkerRequest()).code(), stub.Lane()
            if code == grpc.StatusCode.OK:  # A write to a call that is being refused would cancel it.
                await lane.done_writing()
            return {code, await lane.code()}

    cases = [
        ({}, grpc.StatusCode.OK),
        ({"grpc_secret": None}, grpc.StatusCode.UNAUTHENTICATED),
        ({"grpc_secret": "wrong"}, grpc.StatusCode.UNAUTHENTICATED),
        ({"grpc_tls_cert": None, "grpc_tls_key": None}, grpc.StatusCode.UNAVAILABLE),
        (
            {"grpc_tls_cert": certificate, "grpc_tls_key": key, "grpc_tls_ca": own_certificate},
            grpc.StatusCode.UNAVAILABLE,
        ),
        ({"grpc_tls_ca": certificate}, grpc.StatusCode.UNAVAILABLE),
        ({"grpc_tls_name": "another"}, grpc.StatusCode.UNAVAILABLE),
    ]
    with asyncio.Runner() as runner:
        for changes, expected in cases:
            assert runner.run(codes(replace(right, **changes))) == {expected}, changes


def test_bad_tls_files_stop_the_start(tmp_path):
    certificate, key = write_certificate(tmp_path)
    for files, flag in [
        ((certificate, None, None), "key"),
        ((key, key, None), "cert"),
        ((certificate, key, key), "ca"),
    ]:
        with pytest.raises(StartupError, match=f"--grpc-tls-{flag}"):
            load_tls(Settings(**dict(zip(("grpc_tls_cert", "grpc_tls_key", "grpc_tls_ca"), files, strict=True))))


@pytest.mark.parametrize("route", ["server_info", "model_info"])
def test_the_legacy_names_give_the_same_fields(scripted, route):
    current, legacy = (scripted.http.get(f"/{prefix}{route}").json() for prefix in ("", "get_"))
    assert legacy.keys() == current.keys() and legacy["model_path"] == current["model_path"]
