import json
import shlex
from pathlib import Path

import pytest

from trunkline.common.errors import StartupError
from trunkline.common.models.config import read_config
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.settings.parsing import add_flags, resolve_flags
from trunkline.common.settings.speculation import resolve_speculation
from trunkline.common.settings.spellings.command_line import ESTABLISHED, FlagParser
from trunkline.common.settings.spellings.names import OWN_FLAGS, find_rule
from trunkline.common.settings.spellings.other_engines import SHORT_NAMES, TRANSLATED
from trunkline.offline.engine import _settings as engine_settings

ROOT = Path(__file__).parents[4]
LINES = [line.split(" | ") for line in Path(__file__).with_name("launch_lines.txt").read_text().splitlines()[2:]]
# In the form of the file that vLLM's recipe for gpt-oss names.
RECIPE = """
kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"fuse_allreduce_rms":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
"""


class Parser(FlagParser):
    def error(self, message):
        raise StartupError(message)


PARSER = Parser()
PARSER.add_argument("model", nargs="?")
add_flags(PARSER)


def resolution(line, **environment):
    arguments = PARSER.parse_args(shlex.split(line))
    return resolve_flags(arguments.flags, arguments.config, environment)


def parsed(line, **environment):
    return resolution(line, **environment).settings


def served(line):
    settings = resolve_parallel(parsed(line))
    return resolve_speculation(settings, settings.model_path)


@pytest.mark.parametrize(("expected", "line"), LINES, ids=range(len(LINES)))
def test_each_launch_line_gives_its_layout(expected, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("GPT-OSS_Blackwell.yaml").write_text(RECIPE)
    if not expected[0].isdigit():
        with pytest.raises(StartupError, match=expected):
            served(line)
        return
    settings = served(line)
    assert f"{settings.dp_size} {settings.tp_size} {settings.ep_size} {settings.attn_dp_size}" == expected


def test_at_most_three_launch_lines_are_refused():
    assert len(LINES) > 40 and sum(not expected[0].isdigit() for expected, _ in LINES) <= 3


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32K", "--context-length 32768"),
        ("--max_model_len=25.6k", "--context-length 25600"),
        ("--context-length 9 --max-model-len -1", ""),
        ("--max-model-len 9 --context-length 10", "--context-length 10"),
        ("--kv-cache-memory-bytes 2G", f"--kv-cache-memory-bytes {2**31}"),
        ("--kv-cache-memory-bytes 2g", "--kv-cache-memory-bytes 2000000000"),
        ("-tp 2 -dp 4 -ep", "--tp 8 --ep 8 --attn-dp-size 4"),
        ("-tp=2 -dp 4 -ep --no-enable-expert-parallel", "--tp 2 --dp 4"),
        ("--tp 4 --dp 2 --enable-dp-attention -ep", "--tp 4 --dp 2 --enable-dp-attention --ep 4"),
        (
            "--max-num-seqs 8 --max-num-batched-tokens 1K -dp 4 -ep",
            "--max-running-requests 32 --chunked-prefill-size 4096 --tp 4 --ep 4 --attn-dp-size 4",
        ),
        ("--max-num-seqs 8 -dp 4", "--max-running-requests 8 --dp 4"),
        ("-n 2 -r 1 --master-addr ::1 --headless", "--nnodes 2 --node-rank 1 --dist-init-addr [::1]:29501"),
        ("--master-port 7 --master-addr h", "--dist-init-addr h:7"),
        ("--no-enable-prefix-caching --enforce-eager", "--disable-radix-cache --disable-cuda-graph"),
        ("--disable-radix-cache --enable_prefix_caching --trust_remote_code --no-trust-remote-code", ""),
        ("--no-async-scheduling --seed 3 --block-size 4", "--disable-overlap-schedule --random-seed 3 --page-size 4"),
        ("--generation-config vllm --log-level DEBUG", "--sampling-defaults openai --log-level debug"),
        ("--kv-cache-dtype fp8 --load-format fastsafetensors", "--kv-cache-dtype fp8_e4m3"),
        (
            "--tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3",
            "--tool-call-parser deepseekv32 --reasoning-parser deepseek-v3",
        ),
        ("--disable-log-requests --log-requests --log-requests-level 2", ""),
        ("--tool-call-parser minimax-m2", "--tool-call-parser minimax_m2"),
        ("--reasoning-parser minimax_m2", "--reasoning-parser minimax"),
        ("--reasoning-parser minimax_m2_append_think", "--reasoning-parser minimax-append-think"),
        ("--tool-call-parser qwen3_xml", "--tool-call-parser qwen3_coder"),
        ("""--allowed-origins '["https://a", "https://b"]'""", "--allowed-origins https://a,https://b"),
        (
            """-sc '{"method": "deepseek_mtp", "num_speculative_tokens": 2, "moe_backend": "triton"}'""",
            "--speculative-algorithm NEXTN --speculative-num-steps 2",
        ),
        (
            "-tp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 4 --eplb-config.step_interval 9",
            "--tp 2 --ep 2 --enable-eplb --ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 9",
        ),
        ("--all2all-backend deepep_low_latency", "--moe-a2a-backend deepep"),
        (
            "--speculative_config.method ngram --speculative-config.num_speculative_tokens=4",
            "--speculative-algorithm NGRAM --speculative-num-steps 4",
        ),
        (
            """--hf-overrides '{"a": {"b_b": 1}}' --hf-overrides.a.c_c True""",
            """--json-model-override-args '{"a": {"b_b": 1, "c_c": true}}'""",
        ),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        ),
        ("-tp 2 -pcp 2 -dcp 4 -ep", "--tp 4 --attn-cp-size 2 --dcp-size 4 --ep 4"),
        ("--tp 8 --attn-dp-size 2 --enable-prefill-cp", "--tp 8 --attn-dp-size 2 --attn-cp-size 4"),
        ("--tp 8 --attn-cp-size 2 --enable-prefill-cp --cp-strategy zigzag", "--tp 8 --attn-cp-size 2"),
        ("""-dcp 1 --no-enable-lora --cpu-offload-gb 0 --enable-multimodal""", ""),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "video": 0}'""", "--max-images 2"),
        ("""--limit-mm-data-per-request '{"image": 0}' --media-io-kwargs.video.num_frames 8""", "--max-images 0"),
        ("""--mm-processor-kwargs '{"size": {"shortest_edge": 1024}, "fps": 2}'""", "--image-min-area 1Ki"),
        ("""--mm-process-config '{"image": {"max_pixels": 1048576}}'""", "--image-max-area 1Mi"),
        ("--allowed-media-domains a.test b.test:81", "--image-url-hosts a.test b.test:81"),
    ],
)
def test_a_spelling_has_its_engines_meaning(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_flags_for_other_engines_internals_are_passed_over_in_one_line(caplog):
    result = resolution(
        "-O3 --cudagraph-capture-sizes 1 2 4 -cc.mode=3 --swap-space 4 --attention-backend FLASH_ATTN "
        "--enable-auto-tool-choice the/model"
    )
    result.log_passed_over()
    assert result.settings == Settings()
    assert caplog.messages == [
        "Passed over, as not needed here: --optimization-level, --cudagraph-capture-sizes, --compilation-config, "
        "--swap-space, --attention-backend FLASH_ATTN, --enable-auto-tool-choice"
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--max-model-lne 5", "unknown flag --max-model-lne; did you mean --max-model-len"),
        ("--no-enable-prefix-cashing", "did you mean --no-enable-prefix-caching"),
        ("-tensor-parallel-size 2", "did you mean --tensor-parallel-size"),
        ("--no-port", "unknown flag --no-port"),
        ("--port.a 1", "unknown flag --port.a"),
        ("--max-model-len", "--max-model-len needs a value"),
        ("--max-model-len --port 1", "--max-model-len needs a value"),
        ("--enforce-eager=1", "--enforce-eager takes no value"),
        ("--max-model-len 1", "--max-model-len must be at least 2"),
        ("--master-port x", "--master-port must be an integer"),
        ("-sc []", "--speculative-config must be a JSON object"),
        ("-sc [] -sc.method mtp", "not a JSON object"),
        ("-sc {}", 'needs a "method"'),
        ("-sc.method mtp -sc.num_speculative_tokens 99", "sets --speculative-num-steps, which must be at most"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "rejection_sample_method"),
        ("-sc.model some/drafter", "DRAFT_MODEL"),
        ("-tp 4 -ep --ep-size 2", "--enable-expert-parallel means --ep-size 4, not 2"),
        ("--hf-token s3cret", "^--hf-token is refused: set HF_TOKEN$"),
        ("--kv-offloading-size 8", "use --hicache-size"),
        ("--ssl-certfile c.pem", "--ssl-certfile is refused"),
        ("--logprobs-mode processed_logprobs", "--logprobs-mode is refused"),
        ("--tokenizer-mode mistral", "--tokenizer-mode is refused"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace has no equivalent"),
        ("-pcp 2 --attn-cp-size 2", "not both"),
        ("--lora-dtype float16", "--dtype"),
        ("--limit-mm-per-prompt.video 2", "video"),
        ("--allowed-local-media-path /", "never reads a local path"),
        ("--mm-processor-kwargs.do_resize false", "do_resize"),
    ],
)
def test_a_mistake_or_a_missing_feature_is_named(line, complaint):
    with pytest.raises(StartupError, match=complaint):
        served(line)


def test_every_established_abbreviation_keeps_its_meaning():
    for name in set(ESTABLISHED) - {"help", "config"}:
        flag = OWN_FLAGS[name]
        value = [] if flag.kind is bool else ["{}" if flag.option.is_json_object else "1"]
        for prefix in (name[:length] for length in range(1, len(name))):
            if sum(each.startswith(prefix) for each in ESTABLISHED) == 1:
                [given] = PARSER.parse_args([f"--{prefix}", *value]).flags
                assert find_rule(given.name).translate("1").keys() == {flag.field}, prefix


def test_a_config_file_takes_them_and_loses_to_variables_and_flags(tmp_path):
    extra = "max_model_len: 1K\nseed: 1\nenable-expert-parallel: true\nspeculative_config:\n  method: mtp\n"
    (tmp_path / "c.yaml").write_text(RECIPE + extra)
    assert parsed(f"--config {tmp_path}/c.yaml -dp 2 --enable-prefix-caching", TRUNKLINE_RANDOM_SEED="2") == parsed(
        "--kv-cache-dtype fp8_e4m3 --cuda-graph-max-bs 2048 --chunked-prefill-size 16384 --stream-interval 20 "
        "--context-length 1024 --random-seed 2 --tp 2 --ep 2 --attn-dp-size 2 --speculative-algorithm NEXTN"
    )


def test_an_engine_takes_them_as_keywords():
    keywords = {"model": "a/b", "max_model_len": 99, "enable_prefix_caching": False, "max_queued_requests": 1}
    keywords |= {"tensor_parallel_size": 2, "enable_expert_parallel": True, "speculative_config": {"method": "ngram"}}
    assert engine_settings(keywords) == parsed(
        "--model a/b --context-length 99 --disable-radix-cache --max-queued-requests 1 --tp 2 --ep 2 "
        "--speculative-algorithm NGRAM --disable-log-requests --disable-log-stats"
    )


def test_an_override_under_text_config_keeps_the_other_rope_parameters():
    settings = parsed("--hf-overrides.text_config.rope_parameters.factor 4")
    folder = ROOT / "tests/support/configs/Qwen3.5-35B-A3B"
    rope = read_config(folder, json.loads(settings.json_model_override_args)).rope.values
    assert rope == read_config(folder, {}).rope.values | {"factor": 4} and rope["rope_theta"] == 10**7


def test_every_translated_flag_is_documented_and_every_short_name_is_a_flag():
    page = (ROOT / "docs/migrating.md").read_text()
    assert [name for name in TRANSLATED if f"--{name}" not in page] == []
    assert all(map(find_rule, SHORT_NAMES.values()))
