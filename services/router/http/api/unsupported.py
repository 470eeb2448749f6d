"""Fields of OpenAI's, SGLang's and vLLM's APIs that would change the result, and that are refused by name.

Each has the feature that it asks for. An empty or false value passes, unless the entry lists its own neutral values.
"""

from trunkline.router.http.fields import Features

_PAIRING = "pairing by the client; the router pairs prefill and decode workers itself"
_PROCESSORS = "custom logit processors"
_BUDGET = "budgets for thinking; use reasoning_effort"

SAMPLING: Features = {
    "custom_params": _PROCESSORS,
    "beam_width": ("beam search", 1),
    "watermark": ("watermarks", False, {}, {"enabled": False}),
}
GENERATION: Features = {
    **SAMPLING,
    "image_data": "image_data here; put images in messages, or use /generate",
    "mm_processor_kwargs": "image sizes in a request; start it with --image-max-area",
    "video_data": "video",
    "audio_data": "audio",
    **dict.fromkeys(("input_embeds", "prompt_embeds", "positional_embed_overrides"), "embeddings as input"),
    **dict.fromkeys(("lora_id", "lora_name", "lora_request"), "this way to choose an adapter; use model or lora_path"),
    **dict.fromkeys(("custom_logit_processor", "logits_processors", "vllm_xargs"), _PROCESSORS),
    "use_beam_search": "beam search",
    "watermarking": "watermarks",
    "allowed_token_ids": "lists of allowed tokens; use logit_bias or regex",
    "bad_words": "lists of banned words; use logit_bias",
    "repetition_detection": "stopping at repetitions",
    "guided_whitespace_pattern": "a choice of the whitespace in JSON",
    "thinking_token_budget": (_BUDGET, -1),
    "max_thinking_tokens": (_BUDGET,),
    "require_reasoning": "forced reasoning; end the prompt in the tag that opens it",
    "truncation_side": ("truncation from the right", "left"),
    "bidir_prefix_len": ("bidirectional attention", -1),
    **dict.fromkeys(("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool"), "scoring heads"),
    "return_hidden_states": "hidden states",
    "return_entropy": "entropies",
    "return_sampling_mask": "sampling masks; use logprobs_mode with top logprobs",
    "return_prompt_text": "the prompt's text in replies; use return_token_ids and /detokenize",
    "return_spec_tokens_details": "this form of speculation statistics; use return_meta_info",
    **dict.fromkeys(("return_input_ids_in_sglext", "return_output_ids_in_sglext"), "ids there; use return_token_ids"),
    **dict.fromkeys(("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"), "flat logprobs"),
    "prompt_logprobs": ("this form of prompt logprobs; use echo with logprobs on /v1/completions",),
    "logprob_token_ids": "this form of logprobs; use token_ids_logprob on /generate",
    "token_ids_logprob_rows": "different token ids for each position; use token_ids_logprob",
    "routed_experts_prompt_start": "this form of routed experts; use routed_experts_start_len",
    **dict.fromkeys(("bootstrap_host", "bootstrap_room", "kv_transfer_params", "ec_transfer_params"), _PAIRING),
}
TEMPLATE: Features = {"chat_template": "templates in requests; start it with --chat-template"}
COMPLETIONS: Features = {**TEMPLATE, "suffix": "insertion"}
CHAT: Features = {
    "functions": "the old form of tools",
    "function_call": ("the old form of tools", "none", "auto"),
    "audio": "audio",
    "web_search_options": ("web search",),
    "moderation": "moderation",
    "verbosity": ("a choice of verbosity", "medium"),
    "echo": "echo in chat",
    "include_reasoning": ("replies without their reasoning; ignore reasoning_content", True),
}
MESSAGE: Features = {"function_call": "the old form of tools", "audio": "audio", "tools": "tools in a message"}
TOKENIZE: Features = {"return_token_strs": "the tokens' texts here; use /detokenize"}
