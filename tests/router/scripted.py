"""A fleet in front of the parrot, with keys, a gRPC secret and TLS, and what its tests share."""

import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from tests.router import parrot
from tests.support.checkpoints import write_checkpoint
from tests.support.fleets import running_fleet

API_KEY, ADMIN_KEY, GRPC_SECRET = "client-7f3a", "admin-91bc", "fleet-55de"
TEMPLATE = (
    "{# This model writes </think> and <tool_call>. #}"
    "{% for tool in tools or [] %}tool {{ tool.function | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ message.tool_call_id }}: "
    "{% if message.reasoning_content is defined %}({{ message.reasoning_content }}) {% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %} {{ call.id }}={{ call.function.name }}:{{ call.function.arguments.city }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: {% if enable_thinking %}<think>{% endif %}{% endif %}"
)
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = "<think>\nHm, 日本 😀\n</think>"
TURN = f"{THOUGHT}\n\nOn it.\n\n{CALL % '東京'}\n{CALL % 'Oslo'}"
# What every dialect's form of one conversation must render to.
HISTORY = (
    f"tool {json.dumps(TOOLS[0]['function'])}\nsystem: Be brief.\nuser: Rain?\n"
    "assistant: (Hm.) Wait. a=weather:Oslo b=weather:Rome\ntoola: wet\ntoolb: dry\nuser: So?\nassistant: "
)


def asking(text):
    return [{"role": "user", "content": parrot.say(text)}]


def write_certificate(folder, name="trunkline"):
    """The paths of a self-signed certificate and of its key."""
    certificate, key = str(folder / "cert.pem"), str(folder / "key.pem")
    options = (
        f"-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -addext subjectAltName=DNS:{name}"
    )
    subprocess.run(
        ["openssl", "req", *options.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key


@pytest.fixture(scope="session")
def scripted_fleet(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("parrot"), "llama")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(parrot.ADDED_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    certificate, key = write_certificate(folder)
    security = ["--grpc-secret", GRPC_SECRET, "--grpc-tls-cert", certificate, "--grpc-tls-key", key]
    with running_fleet(folder, log_level="debug") as fleet:
        router = fleet.start("router", "--api-key", API_KEY, "--admin-api-key", ADMIN_KEY, *security)
        router.http.headers["authorization"] = f"Bearer {API_KEY}"
        router.wait_for(
            fleet.start("tokenizer", "--chat-template", TEMPLATE, *security),
            fleet.start("detokenizer", *security),
            fleet.start("worker", *security, program=[sys.executable, "-P", parrot.__file__]),
        )
        yield fleet
        for secret in (API_KEY, ADMIN_KEY, GRPC_SECRET):
            assert not any(secret in service.log for service in fleet.services)


@pytest.fixture(scope="session")
def scripted(scripted_fleet):
    return scripted_fleet.services[0]
