"""The files that deploy a fleet. No container runs here."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import grimp
import kubernetes_validate
import pytest
import yaml

from tests.support.fleets import RedisServer
from trunkline.cli.main import build_parser, serve_settings
from trunkline.common.fleet.store import connect
from trunkline.common.settings import SERVICES, Settings
from trunkline.common.settings.flags import flags_of
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.router.records.redis_store import RedisRecordStore
from trunkline.router.sessions.sessions import session_budget

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TARGETS = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
VARIABLES = {variable for flag in flags_of(Settings) for variable in flag.variables}
KUBERNETES = ROOT / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
CONFIG_MAPS = {
    each["name"]: {line.partition("=")[0] for line in each["literals"]} for each in KUSTOMIZATION["configMapGenerator"]
}
RESOURCES = [
    each for name in KUSTOMIZATION["resources"] for each in yaml.safe_load_all((KUBERNETES / name).read_text())
]


def compose_services(*files, **variables):
    alone = shutil.which("docker-compose", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    command = [alone] if alone else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose, which `make test` installs")
    command += ["--env-file", os.devnull, *(part for file in files for part in ("-f", file)), "config"]
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | variables
    return yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]


def parsed_command(service):
    command = service["command"]
    return build_parser().parse_args(command.split() if isinstance(command, str) else command)


def test_compose_needs_no_settings_and_publishes_only_the_router():
    services = compose_services("compose.yaml")
    assert services.keys() == {"redis", *SERVICES}
    assert [name for name, service in services.items() if "ports" in service] == ["router"]
    assert "127.0.0.1" in str(services["router"]["ports"])
    for name in SERVICES:
        assert services[name]["build"]["target"] == parsed_command(services[name]).command == name in TARGETS
        assert {each for each in services[name]["environment"] if each.startswith("TRUNKLINE_")} <= VARIABLES


def test_the_gpu_override():
    worker = compose_services("compose.yaml", "compose.gpu.yaml", WORKER_ARGS="--tp 2", GPUS_PER_WORKER="2")["worker"]
    assert worker["build"]["target"] == "worker-cuda" in TARGETS
    assert (parsed_command(worker).device, parsed_command(worker).tp_size, worker["entrypoint"][1]) == (
        "cuda",
        "2",
        "2",
    )
    assert "/models" in str(worker["volumes"])


def test_replicas_claim_gpus_of_their_own(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-%s\\n' a b c\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    def claim(count):
        """The process, which lives until its input closes, and its first line."""
        command = [
            ROOT / "deploy/claim_gpus.sh",
            str(count),
            tmp_path,
            "sh",
            "-c",
            "echo $CUDA_VISIBLE_DEVICES; exec cat",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True, **pipes)
        return process, process.stdout.readline().strip()

    first, gpus = claim(2)
    assert gpus == "GPU-a,GPU-b"
    refused, complaint = claim(2)
    assert refused.wait() == 1 and "needs 2 GPUs, and 1 are free" in complaint
    second, gpus = claim(1)
    assert gpus == "GPU-c"
    first.kill()
    first.wait()
    third, gpus = claim(2)
    assert gpus == "GPU-a,GPU-b"
    for process in (first, refused, second, third):
        process.communicate()


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda each: f"{each['kind']}-{each['metadata']['name']}")
def test_a_manifest_fits_its_schema(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    if resource["kind"] == "Deployment" and resource["metadata"]["name"] in SERVICES:
        [container] = resource["spec"]["template"]["spec"]["containers"]
        assert container["image"].removeprefix("trunkline-") in TARGETS
        assert container["image"] in [image["name"] for image in KUSTOMIZATION["images"]]
        arguments = build_parser().parse_args(container.get("args", [container["name"]]))
        grace = resource["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        assert grace > float(arguments.drain_timeout or Settings().drain_timeout)


def test_the_multi_node_worker_gives_each_pod_its_rank_and_gpus(monkeypatch):
    service, workers = resources = [*yaml.safe_load_all((KUBERNETES / "multi-node-worker.yaml").read_text())]
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    spec, template = workers["spec"], workers["spec"]["template"]
    [container] = template["spec"]["containers"]
    assert container["image"] in [image["name"] for image in KUSTOMIZATION["images"]]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    [variable] = (each["name"] for each in container["env"] if "pod-index" in str(each))
    monkeypatch.setenv(variable, "1")
    settings = resolve_parallel(serve_settings(build_parser().parse_args([*container["args"], "--model", "M"])))
    assert (settings.node_rank, settings.nnodes) == (1, spec["replicas"])
    assert settings.node_ranks == container["resources"]["limits"]["nvidia.com/gpu"]
    assert settings.dist_init_addr.startswith(f"{workers['metadata']['name']}-0.{service['metadata']['name']}.")
    assert spec["serviceName"] == service["metadata"]["name"]


def manifests(kind):
    return {each["metadata"]["name"]: each["spec"] for each in RESOURCES if each["kind"] == kind}


def pod(name):
    return manifests("Deployment")[name]["template"]["spec"]


@pytest.mark.parametrize("name", ["tokenizer", "detokenizer", "worker"])
def test_a_start_may_take_a_day(name):
    probe = pod(name)["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 24 * 3600


def test_only_our_pods_reach_redis_and_grpc():
    def selected(selector):
        [rule] = selector["matchExpressions"]
        assert (rule["key"], rule["operator"]) == ("app", "In")
        return set(rule["values"])

    apps = {each["template"]["metadata"]["labels"]["app"] for each in manifests("Deployment").values()}
    [policy] = manifests("NetworkPolicy").values()
    [[peer]] = [rule["from"] for rule in policy["ingress"]]
    assert selected(policy["podSelector"]) == apps - {"router"}
    assert peer.keys() == {"podSelector"} and selected(peer["podSelector"]) == apps - {"redis"}


def redis_of_compose():
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["redis"]
    return shlex.split(service["command"])[1:], service["volumes"][0].partition(":")[2]


def redis_of_kubernetes():
    [container], [volume] = pod("redis")["containers"], pod("redis")["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] in manifests("PersistentVolumeClaim")
    return container["args"], container["volumeMounts"][0]["mountPath"]


@pytest.mark.parametrize("deployed", [redis_of_compose, redis_of_kubernetes])
def test_the_deployed_redis_keeps_sessions_when_it_is_killed(deployed, tmp_path):
    flags, volume = deployed()
    server = RedisServer(*(str(tmp_path) if flag == volume else flag for flag in flags))

    async def scenario():
        async with connect(server.url) as client:
            store = RedisRecordStore(client, session_budget(Settings()))
            assert await store.write("a", b"1", {b"turn": b"ids"}, 60, is_new=True)
            server.stop()
            server.start()
            assert await store.read("a") == {b"stamp": b"1", b"turn": b"ids"}

    try:
        asyncio.run(scenario())
        assert server.client.config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
    finally:
        server.stop()


def test_the_manifests_set_real_variables():
    assert set().union(*CONFIG_MAPS.values()) <= VARIABLES


def test_new_weights_restart_no_router_and_replace_a_member_only_once_they_get_traffic():
    compose = compose_services("compose.yaml")
    for name in SERVICES:
        [container], is_member = pod(name)["containers"], name != "router"
        maps = [CONFIG_MAPS[each["configMapRef"]["name"]] for each in container["envFrom"] if "configMapRef" in each]
        for variables in (set().union(*maps), compose[name]["environment"]):
            assert ("TRUNKLINE_MODEL_PATH" in variables) == is_member
        if is_member:
            ready, alive = (container[probe]["exec"]["command"] for probe in ("readinessProbe", "livenessProbe"))
            assert [build_parser().parse_args(command[1:]).ready for command in (ready, alive)] == [True, False]
            assert compose[name]["healthcheck"]["test"][1:] == ready
            assert manifests("Deployment")[name]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def requirements(group):
    entries = PROJECT["dependency-groups"][group]
    return {
        each for entry in entries for each in ([entry] if isinstance(entry, str) else requirements(*entry.values()))
    }


def normalized(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.parametrize(("service", "group"), [("router", "router"), ("tokenizer", "text"), ("detokenizer", "text")])
def test_a_light_image_installs_what_its_service_imports(service, group, monkeypatch):
    assert requirements(group) <= {
        *PROJECT["project"]["dependencies"],
        *PROJECT["project"]["optional-dependencies"]["trace"],
    }
    monkeypatch.syspath_prepend(ROOT / ".src")
    graph = grimp.build_graph("trunkline", include_external_packages=True, cache_dir=None)
    own = graph.find_descendants(f"trunkline.{service}") | {"trunkline.cli.service"}
    imported = {each for module in own for each in graph.find_upstream_modules(module) if "trunkline" not in each}
    if service == "router":
        imported -= {"huggingface_hub", "transformers"}  # Imported inside functions that only the others call.
    installed, providers = set(map(normalized, requirements(group))), metadata.packages_distributions()
    missing = [
        each for each in imported - sys.stdlib_module_names if installed.isdisjoint(map(normalized, providers[each]))
    ]
    assert not missing and "torch" not in installed


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which `make test` installs")
def test_the_alerts_fire_only_when_something_is_wrong_and_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests" / "fleet" / "samples" / "alerts.yaml"], check=True)
