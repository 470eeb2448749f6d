import argparse
import dataclasses
import json

import msgspec
import pytest

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings, parsing
from trunkline.common.settings.flags import flags_of


def parse(*argv, **environment):
    parser = argparse.ArgumentParser()
    parsing.add_flags(parser)
    return parsing.resolve(parser.parse_args(argv), environment)


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config={tmp_path / 'c.yaml'}"

    return write


def test_nothing_given_means_the_defaults():
    assert parse() == Settings()


def test_repeats_prefixes_aliases_and_switches():
    settings = parse(
        *("--port", "1", "--port=2", "--model", "a/b", "--cuda-graph-max-bs=64", "--mem-frac", "0.5"),
        *("--disable-radix-cache", "--chunked-prefill-size", "-1"),
    )
    assert settings == Settings(
        port=2,
        model_path="a/b",
        cuda_graph_max_bs_decode=64,
        mem_fraction_static=0.5,
        disable_radix_cache=True,
        chunked_prefill_size=-1,
    )


@pytest.mark.parametrize(
    ("text", "size"), [("77", 77), ("1.001k", 1001), ("2M", 2_000_000), ("32Ki", 32768), ("1Gi", 2**30)]
)
def test_sizes(text, size):
    assert parse("--max-total-tokens", text).max_total_tokens == size


@pytest.mark.parametrize(
    ("flag", "text", "complaint"),
    [
        ("--port", "http", "an integer"),
        ("--port", "0", "at least 1"),
        ("--port", "65536", "at most 65535"),
        ("--max-total-tokens", "8K", "a size"),
        ("--max-total-tokens", "1.5Ki", "a size"),
        ("--mem-fraction-static", "nan", "a number"),
        ("--dtype", "int4", "one of auto, bfloat16"),
        ("--json-model-override-args", "[1]", "a JSON object"),
        ("--json-model-override-args", "{'a': 1}", "a JSON object"),
        ("--served-model-name", "caf\udce9", "UTF-8"),
    ],
)
def test_a_bad_value_is_named(flag, text, complaint):
    with pytest.raises(StartupError, match=f"^{flag} must be .*{complaint}") as error:
        parse(flag, text)
    assert repr(text) in str(error.value)


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    settings = parse(
        config("port: 1\npage-size: 1\nhost: file\ndisable-radix-cache: true\n"),
        "--port=3",
        TRUNKLINE_PORT="tcp://10.0.0.1:80",  # What Kubernetes sets for a Service named trunkline.
        TRUNKLINE_PAGE_SIZE="2",
        TRUNKLINE_HOST="",
        TRUNKLINE_DISABLE_RADIX_CACHE="False",
        TRUNKLINE_MODEL="a/b",
    )
    assert settings == Settings(port=3, page_size=2, host="file", model_path="a/b")


def test_a_bad_variable_is_named():
    with pytest.raises(StartupError, match="TRUNKLINE_DISABLE_RADIX_CACHE must be true or false, not 'maybe'"):
        parse(TRUNKLINE_DISABLE_RADIX_CACHE="maybe")


def test_a_secret_is_never_repeated():
    port = next(flag for flag in flags_of(Settings) if flag.field == "port")
    secret = dataclasses.replace(port, option=dataclasses.replace(port.option, secret=True))
    with pytest.raises(StartupError, match=r"^--key must be an integer$"):
        parsing._value(secret, "--key", "hunter2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_values_are_taken_as_typed(config, encoding):
    lines = [
        "format-version: 1",
        "model: 模型/a",
        "revision: 1.10",
        "served_model_name: no",
        "context-length: 32Ki",
        "tokenizer-path:",
        "json-model-override-args: {num_hidden_layers: 4, rope_scaling: null}",
    ]
    assert parse(config("\r\n".join(lines), encoding)) == Settings(
        model_path="模型/a",
        revision="1.10",
        served_model_name="no",
        context_length=32768,
        json_model_override_args=json.dumps({"num_hidden_layers": 4, "rope_scaling": None}),
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port: 1\npage-sise: 2", "line 2: unknown key 'page-sise'; did you mean 'page-size'"),
        ("from-the-future: 1\nformat-version: 2", "format-version is '2', and this trunkline reads 1"),
        ("model: a\nmodel-path: b", "line 2: model-path is set twice"),
        ("port: [1, 2]", "port takes a single value"),
        ("port: eighty", "line 1: port must be an integer"),
        ("- port", "must hold `key: value` lines"),
        ("port: 1\n\thost: a", "line 2: not valid YAML"),
        ("kernels: {a: !!python/name:os.getcwd ''}", "only what JSON can"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(config, text, complaint):
    with pytest.raises(StartupError, match=complaint):
        parse(config(text))


def test_a_missing_config_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.yaml.*No such file"):
        parse("--config", str(tmp_path / "absent.yaml"))


def test_every_setting_has_a_flag_and_survives_the_trip_to_a_child():
    for flag in flags_of(Settings):
        number = flag.option.maximum or max(flag.option.minimum or 0, 7)
        text = '{"a": 1}' if flag.option.is_json_object else (flag.option.choices or (str(number),))[-1]
        settings = parse(flag.spellings[0], *([] if flag.kind is bool else [text]))
        value = True if flag.kind is bool else flag.kind(text)
        assert getattr(settings, flag.field) == ((value,) if flag.option.is_list else value)
        assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


def test_printing_the_settings_shows_no_secret():
    secrets = dict.fromkeys(("api_key", "admin_api_key", "grpc_secret", "redis_url"), "s3cret")
    assert "port=30000" in (shown := repr(Settings(**secrets))) and "s3cret" not in shown
