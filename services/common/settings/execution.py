"""Settings of the worker's device, weights and kernels."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ExecutionSettings:
    device: str = option("auto", "`auto` takes CUDA if there is a GPU.", choices=("auto", "cuda", "cpu"))
    base_gpu_id: int = option(0, "The first GPU to use.", minimum=0)
    dtype: str = option(
        "auto",
        "`auto` is bfloat16 on a GPU (float16 for a float16 checkpoint). On a CPU it is bfloat16 where the "
        "processor has instructions for it, and float32 elsewhere.",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = option(
        None,
        "By default, the checkpoint's format. `fp8` also quantises an unquantised checkpoint while loading it.",
        choices=(
            *("fp8", "w8a8_fp8", "mxfp8", "mxfp4", "compressed-tensors"),
            *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
            *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"),
        ),
    )
    kv_cache_dtype: str = option(
        "auto",
        "The KV cache's dtype. `auto` is the model's, or `fp8_e4m3` on Ada, Hopper and later GPUs if "
        "the checkpoint asks for it.",
        choices=("auto", "bf16", "bfloat16", "fp8_e4m3"),
    )
    mamba_ssm_dtype: str | None = option(
        None,
        "The dtype of a hybrid model's SSM state. By default, the one in the model's config, or else float32.",
        choices=("float32", "bfloat16", "float16"),
    )
    load_format: str = option(
        "auto", "`dummy` reads no weights and uses random ones.", choices=("auto", "safetensors", "dummy")
    )
    context_length: int | None = option(
        None, "The limit on prompt plus output. By default, the model's.", is_size=True, minimum=2
    )
    json_model_override_args: str = option("{}", "Keys to override in the model's config.", is_json_object=True)
    mem_fraction_static: float | None = option(
        None,
        "The share of the device's memory for weights and KV cache. By default the KV cache takes all GPU memory that "
        "a step does not need, or on a CPU a quarter of the free memory, 4 GiB at most.",
        minimum=0.01,
        maximum=1,
    )
    gpu_memory_utilization: float | None = option(
        None,
        "The share of the device's memory for everything: weights, KV cache, activations and CUDA graphs.",
        minimum=0.01,
        maximum=1,
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "The most bytes of KV cache on each GPU, in place of either share. As in vLLM, `10G` means `10Gi`.",
        is_size=True,
        minimum=1,
    )
    enable_return_routed_experts: bool = option(False, "Record routed experts, so that requests can ask for them.")
    enable_return_indexer_topk: bool = option(False, "Let requests ask which tokens sparse attention selected.")
    attention_backend: str = option(
        "auto",
        "The attention kernels. `fa3` means `flashinfer`, which runs FlashAttention-3 on Hopper. `trtllm_mha` is for "
        "Blackwell.",
        choices=("auto", "flashinfer", "fa3", "triton", "trtllm_mha", "torch_native"),
    )
    moe_runner_backend: str = option(
        "auto",
        "The MoE kernels. FlashInfer's are for NVFP4 and FP8 on Blackwell, but `flashinfer_cutlass` runs FP8 only "
        "on Hopper.",
        choices=("auto", "triton", "flashinfer_trtllm", "flashinfer_cutlass", "torch_native"),
    )
    fp8_gemm_backend: str = option(
        "auto",
        "The FP8 GEMM kernels. `flashinfer_trtllm` is for Blackwell.",
        choices=("auto", "triton", "flashinfer_trtllm"),
    )
    kernels: str = option("{}", 'Kernels to use, by op, such as `{"linear": "torch"}`.', is_json_object=True)
    cuda_graph_max_bs_decode: int | None = option(
        None,
        "The largest decode batch to run as a CUDA graph. By default, `--max-running-requests`.",
        aliases=("--cuda-graph-max-bs",),
        minimum=1,
    )
    disable_cuda_graph: bool = option(False, "Capture no CUDA graphs.")
    disable_decode_cuda_graph: bool = option(False, "Capture no CUDA graphs for decode steps.")
    disable_prefill_cuda_graph: bool = option(False, "Capture no CUDA graphs for steps with prompt tokens.")
