"""The flags of vLLM, and those of SGLang that are not trunkline's own. docs/migrating.md describes them.

A flag of trunkline's own hides a row with its name. A row for a missing feature either refuses the flag or sets the
setting that is refused, and in the second case needs no change when the feature is added.
"""

import json
import re
from collections.abc import Callable

from trunkline.common.settings.spellings.rules import (
    Rule,
    Texts,
    clears,
    json_object,
    one_of,
    passed_over,
    refused,
    rows,
    sets,
)

# These are not settings. They become settings once all flags are known.
EXPERT_PARALLEL, MASTER_ADDR, MASTER_PORT = "enable_expert_parallel", "master_addr", "master_port"
PREFILL_CP, ALL_RANKS_CP = "prefill_context_parallel_size", "enable_prefill_cp"

_SIZE_SUFFIXES = {"m": "M", "g": "G", "t": "T", "K": "Ki", "M": "Mi", "G": "Gi", "T": "Ti"}
_SPECULATIVE_FIELDS = {
    "method": "speculative_algorithm",
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "disable_by_batch_size": "speculative_max_batch_size",
}
_EPLB_FIELDS = {"num_redundant_experts": "ep_num_redundant_experts", "step_interval": "eplb_rebalance_num_iterations"}
_AREA_FIELDS = {
    **dict.fromkeys(("shortest_edge", "min_pixels"), "image_min_area"),
    **dict.fromkeys(("longest_edge", "max_pixels"), "image_max_area"),
}
_VIDEO_KEYS = {"video", "videos_kwargs", "audio", "fps", "do_sample_frames"}


def _size(text: str) -> str:
    """In vLLM, small letters are powers of 1,000 and capitals are powers of 1,024."""
    return re.sub(r"(?<=\d)[mgtKMGT]$", lambda suffix: _SIZE_SUFFIXES[suffix[0]], text.strip())


def _max_model_len(text: str) -> Texts:
    """Without a limit, a sequence may be as long as the model and the KV cache allow, which is vLLM's `auto`."""
    return {"context_length": None if text.lower() in ("auto", "-1") else _size(text)}


def _speculative_method(method: str) -> str:
    return "NEXTN" if method.endswith("mtp") else method.removesuffix("_gpu").upper()


def _speculative_config(text: str) -> Texts:
    """Drafts never change the output's distribution, so the other keys only tune the drafter."""
    config = json_object(text)
    if config.get("rejection_sample_method", "standard") not in ("standard", "block", "strict", "probabilistic"):
        raise ValueError("is refused: its rejection_sample_method accepts drafts that the model would not sample")
    if config.get("model") in ("ngram", "[ngram]", "mtp"):
        config["method"] = config.pop("model").strip("[]")
    if "method" not in config and "model" not in config:
        raise ValueError('needs a "method", such as "mtp" or "ngram"')
    config["method"] = _speculative_method(str(config.get("method", "draft_model")))
    return {field: str(config[key]) for key, field in _SPECULATIVE_FIELDS.items() if key in config}


def _structured_outputs_config(text: str) -> Texts:
    config = json_object(text)
    if asked := [key for key, value in config.items() if value and key not in ("backend", "reasoning_parser")]:
        raise ValueError(f"is refused: {asked[0]} has no equivalent")
    return {"reasoning_parser": str(config["reasoning_parser"])} if config.get("reasoning_parser") else {}


def _attention_config(text: str) -> Texts:
    if json_object(text).get("use_non_causal"):
        raise ValueError("is refused: use_non_causal has no equivalent")
    return {}


def _limit_mm_per_prompt(text: str) -> Texts:
    """A limit is a count, or an object with a count and hints for profiling."""
    limits = json_object(text)
    counts = {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()}
    if any(count for kind, count in counts.items() if kind != "image"):
        raise ValueError("is refused: video and audio are not supported")
    return {} if counts.get("image") is None else {"max_images": str(counts["image"])}


def _mm_processor_kwargs(text: str) -> Texts:
    config = json_object(text)
    for nested in ("image", "images_kwargs", "size"):
        config |= json_object(json.dumps(config.pop(nested, {})))
    if others := config.keys() - _AREA_FIELDS.keys() - _VIDEO_KEYS:
        raise ValueError(f"is refused: {min(others)} has no equivalent")
    return {field: str(config[key]) for key, field in _AREA_FIELDS.items() if key in config}


def _media_io_kwargs(text: str) -> Texts:
    if json_object(text).get("image"):
        raise ValueError("is refused: its options for images have no equivalent")
    return {}


def _all2all_backend(text: str) -> Texts:
    return {"moe_a2a_backend": "deepep"} if text.startswith("deepep") else {}


def _eplb_config(text: str) -> Texts:
    """The other keys only tune how vLLM measures and moves."""
    config = json_object(text)
    return {field: str(config[key]) for key, field in _EPLB_FIELDS.items() if key in config}


TRANSLATED: dict[str, Rule] = {
    **rows("tokenizer=", sets("tokenizer_path")),
    **rows("max-model-len=", _max_model_len),
    **rows("hf-overrides=", sets("json_model_override_args")),
    **rows("seed=", sets("random_seed")),
    **rows("generation-config=", one_of("sampling_defaults", {"auto": "model", "vllm": "openai"})),
    **rows("structured-outputs-config=", _structured_outputs_config),
    **rows("limit-mm-per-prompt= limit-mm-data-per-request=", _limit_mm_per_prompt),
    **rows("mm-processor-kwargs= mm-process-config=", _mm_processor_kwargs),
    **rows("media-io-kwargs=", _media_io_kwargs),
    **rows("enable-prompt-tokens-details", sets("enable_cache_report")),
    **rows("enable-log-requests log-requests", clears("disable_log_requests")),
    **rows("shutdown-timeout=", sets("drain_timeout")),
    **rows("max-num-seqs=", lambda text: {"max_running_requests": _size(text)}, is_per_group=True),
    **rows("max-num-batched-tokens=", lambda text: {"chunked_prefill_size": _size(text)}, is_per_group=True),
    **rows("block-size=", sets("page_size")),
    **rows("enable-prefix-caching", clears("disable_radix_cache")),
    **rows("async-scheduling", clears("disable_overlap_schedule")),
    **rows("enforce-eager", sets("disable_cuda_graph")),
    **rows("max-cudagraph-capture-size=", sets("cuda_graph_max_bs_decode")),
    **rows("mamba-ssm-cache-dtype=", lambda text: {"mamba_ssm_dtype": None if text == "auto" else text}),
    **rows("max-loras=", sets("max_loras_per_batch")),
    **rows("enable-sleep-mode", sets("enable_memory_saver")),
    **rows("speculative-config=", _speculative_config),
    **rows("spec-method=", lambda text: {"speculative_algorithm": _speculative_method(text)}),
    **rows("spec-model=", sets("speculative_draft_model_path")),
    **rows("spec-tokens=", sets("speculative_num_steps")),
    **rows("enable-expert-parallel", sets(EXPERT_PARALLEL)),
    **rows("prefill-context-parallel-size=", sets(PREFILL_CP)),
    **rows("enable-prefill-cp enable-prefill-context-parallel enable-nsa-prefill-context-parallel", sets(ALL_RANKS_CP)),
    **rows("all2all-backend=", _all2all_backend),
    **rows("eplb-config=", _eplb_config),
    **rows("master-addr=", sets(MASTER_ADDR)),
    **rows("master-port=", sets(MASTER_PORT)),
    **rows("distributed-timeout-seconds=", sets("dist_timeout")),
}

_REFUSED: dict[str, Rule] = {
    # Features that trunkline lacks, a row for each.
    **rows("lora-dtype=", refused("adapters take the model's --dtype", unless=("auto",))),
    **rows("default-mm-loras= enable-tower-connector-lora", refused("adapters apply only to the language model")),
    **rows("allowed-local-media-path=", refused("the server never reads a local path", unless=("",))),
    **rows("enable-mm-embeds mm-encoder-only encoder-only", refused("the vision tower runs only inside a worker")),
    **rows("cpu-offload-gb= offload-group-size=", refused("weights are not offloaded to the host", unless=("0",))),
    **rows("runner= task= convert=", refused("only text generation is served", unless=("auto", "generate", "none"))),
    **rows("is-embedding pooler-config= enable-prompt-embeds", refused("embeddings are not supported")),
    **rows(
        "logits-processors+ enable-custom-logit-processor middleware= tool-parser-plugin= reasoning-parser-plugin= "
        "io-processor-plugin= worker-cls= worker-extension-cls= scheduler-cls= tool-server=",
        refused("plugins are not supported"),
    ),
    **rows(
        "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= root-path= uds=",
        refused("HTTP is served in the clear on --host and --port; put a reverse proxy in front"),
    ),
    # Flags whose job is done another way.
    **rows(
        "data-parallel-size-local= data-parallel-address= data-parallel-rank= data-parallel-start-rank= "
        "data-parallel-hybrid-lb data-parallel-external-lb",
        refused("for several nodes, give --nnodes, --node-rank and --dist-init-addr, or run a fleet"),
    ),
    **rows("kv-transfer-config=", refused("use --disaggregation-mode in a fleet")),
    **rows("kv-offloading-size= kv-offloading-backend=", refused("use --hicache-size, which is for each rank")),
    **rows("download-dir=", refused("set HF_HUB_CACHE")),
    **rows("hf-token=", refused("set HF_TOKEN")),
    **rows("device-ids=", refused("set CUDA_VISIBLE_DEVICES")),
    **rows("tokenizer-revision= code-revision=", refused("use --revision, or a folder as --tokenizer-path")),
    **rows("hf-config-path= rope-scaling= rope-theta= disable-sliding-window", refused("use --hf-overrides")),
    **rows(
        "tokenizer-mode= config-format=",
        refused(
            "drop it, to use Hugging Face's config and a Jinja chat template",
            unless=("auto", "hf", "slow", "deepseek_v32", "deepseek_v4"),
        ),
    ),
    **rows("num-gpu-blocks-override=", refused("use --max-total-tokens")),
    **rows("max-num-queued-reqs=", refused("use --max-queued-requests, which counts only waiting sequences")),
    **rows("mamba-cache-dtype=", refused("use --mamba-ssm-dtype", unless=("auto",))),
    **rows(
        "scheduling-policy=",
        refused("priorities are always on here, and the higher `priority` goes first", unless=("fcfs",)),
    ),
    **rows("logprobs-mode=", refused("send `logprobs_mode` in each request", unless=("raw_logprobs",))),
    **rows(
        "override-generation-config= preferred-sampling-params=",
        refused("send the values in each request, or edit generation_config.json", unless=("{}",)),
    ),
    **rows("enable-force-include-usage", refused("send `stream_options.include_usage` in each request")),
    **rows("response-role=", refused("replies have the role `assistant`", unless=("assistant",))),
    **rows(
        "return-tokens-as-token-ids exclude-tools-when-tool-choice-none masked-token-ids+ watermark-config= "
        "quantization-config= kv-cache-dtype-skip-layers+ calculate-kv-scales reasoning-config= enable-fp32-lm-head",
        refused("it changes results, and has no equivalent"),
    ),
}

_PASSED_OVER: dict[str, Rule] = {
    # What trunkline always does.
    **rows(
        "enable-auto-tool-choice enable-chunked-prefill enable-reasoning headless max-logprobs= "
        "chat-template-content-format= enable-request-id-headers enable-tokenizer-info-endpoint",
        passed_over,
    ),
    **rows("attention-config=", _attention_config),
    # vLLM's compiler and kernels.
    **rows(
        "compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes+ cuda-graph-sizes+ "
        "max-seq-len-to-capture= kernel-config= moe-backend= linear-backend= mamba-backend= gdn-prefill-backend= "
        "sparse-indexer-topk-backend= enable-flashinfer-autotune disable-cascade-attn model-impl= "
        "guided-decoding-backend= mm-encoder-tp-mode= mm-processor-cache-gb= mm-processor-cache-type= "
        "mm-encoder-attn-backend= skip-mm-profiling disable-mm-preprocessor-cache mm-shm-cache-max-object-size-mb=",
        passed_over,
    ),
    # Its scheduler and cache.
    **rows(
        "swap-space= long-prefill-token-threshold= max-num-partial-prefills= max-long-partial-prefills= "
        "num-scheduler-steps= async-scheduling-depth= scheduler-reserve-full-isl prefix-caching-hash-algo= "
        "disable-hybrid-kv-cache-manager mamba-cache-mode= mamba-block-size= enable-dbo dbo-decode-token-threshold= "
        "dbo-prefill-token-threshold= expert-placement-strategy= enable-ep-weight-filter",
        passed_over,
    ),
    # Its processes, loader and logs.
    **rows(
        "distributed-executor-backend= data-parallel-backend= data-parallel-rpc-port= api-server-count= numa-bind "
        "renderer-num-workers= disable-frontend-multiprocessing disable-nccl-for-dp-synchronization "
        "safetensors-load-strategy= model-loader-extra-config= max-parallel-loading-workers= ignore-patterns+ "
        "use-tqdm-on-load max-log-len= uvicorn-log-level= "
        "disable-uvicorn-access-log disable-fastapi-docs enable-server-load-tracking enable-mfu-metrics",
        passed_over,
    ),
    # How either engine stores and applies LoRA adapters.
    **rows(
        "max-cpu-loras= fully-sharded-loras specialize-active-lora lora-backend= lora-eviction-policy= "
        "max-lora-chunk-size= enable-lora-overlap-loading",
        passed_over,
    ),
    # SGLang's internals.
    **rows(
        "hicache-write-policy= hicache-io-backend= hicache-mem-layout= hicache-storage-prefetch-policy=", passed_over
    ),
    **rows(
        "enable-multimodal mm-attention-backend= mm-enable-dp-encoder keep-mm-feature-on-device "
        "disable-fast-image-processor mm-max-concurrent-calls= mm-per-request-timeout=",
        passed_over,
    ),
    **rows(
        "eplb-algorithm= eplb-rebalance-layers-per-chunk= eplb-min-rebalancing-utilization-threshold= deepep-config= "
        "ep-dispatch-algorithm= expert-distribution-recorder-mode= expert-distribution-recorder-buffer-size=",
        passed_over,
    ),
    **rows(
        "cp-strategy= dcp-comm-backend= cp-kv-cache-interleave-size= dcp-kv-cache-interleave-size= "
        "enable-torch-compile torch-compile-max-bs= cuda-graph-bs+ disable-cuda-graph-padding sampling-backend= "
        "prefill-attention-backend= decode-attention-backend= fp4-gemm-backend= disable-shared-experts-fusion "
        "enable-nccl-nvls enable-p2p-check enable-two-batch-overlap schedule-conservativeness= "
        "num-continuous-decode-steps= scheduler-recv-interval= mamba-scheduler-strategy= mamba-full-memory-ratio= "
        "tokenizer-worker-num= skip-server-warmup decode-log-interval= log-level-http= log-requests-level=",
        passed_over,
    ),
}

OTHER_FLAGS = TRANSLATED | _REFUSED | _PASSED_OVER

# Other names for flags of either kind. On a command line they have one dash.
SHORT_NAMES = {
    "tp": "tensor-parallel-size",
    "dp": "data-parallel-size",
    "pp": "pipeline-parallel-size",
    "ep": "enable-expert-parallel",
    "pcp": "prefill-context-parallel-size",
    "dcp": "decode-context-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "n": "nnodes",
    "r": "node-rank",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "asc": "api-server-count",
    "O": "optimization-level",
}


def _renamed(**names: str | None) -> Callable[[str], str | None]:
    return lambda text: names.get(text, text)


def _origins(text: str) -> str:
    try:
        return ",".join(json.loads(text)) if text.startswith("[") else text
    except (ValueError, RecursionError, TypeError):
        return text


# Other engines' values for flags of trunkline's own. None passes the flag over. Among a flag's choices, case and
# punctuation need no entry: `deepseek_v3` finds both `deepseek-v3` and `deepseekv3`.
OTHER_VALUES: dict[str, Callable[[str], str | None]] = {
    "tool_call_parser": _renamed(
        openai="gpt-oss", llama3_json="llama3", qwen3_xml="qwen3_coder", qwen3_json="hermes", glm="glm45"
    ),
    "reasoning_parser": _renamed(
        openai_gptoss="gpt-oss",
        glm47="glm45",
        minimax_m2="minimax",
        minimax_m2_append_think="minimax-append-think",
        nemotron_v3="nemotron_3",
    ),
    "kv_cache_dtype": _renamed(fp8="fp8_e4m3", fp8_ds_mla="fp8_e4m3"),
    "kv_cache_memory_bytes": _size,
    "load_format": _renamed(hf=None, fastsafetensors=None, instanttensor=None, runai_streamer=None),
    "attention_backend": lambda text: None if text.isupper() else text,  # vLLM's kernels have names in capitals.
    "allowed_origins": _origins,
}
