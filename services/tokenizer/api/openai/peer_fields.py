"""Request fields of vLLM and SGLang that change the result, so that ignoring them would mislead."""

from ..http.json_body import Instead, Neutral

PEER_FIELDS: Neutral = {
    # vLLM's. Its `structured_outputs` and `guided_*` are honoured, in constraints.py.
    "chat_template": Instead("the server's --chat-template"),
    "documents": Instead("messages", [[]]),
    "length_penalty": [1, 1.0],
    "logits_processors": Instead("logit_processor", [[]]),
    "media_io_kwargs": [{}],
    "prompt_embeds": Instead("prompt_embeddings"),
    "prompt_logprobs": Instead("prompt_logprobs_from"),
    "repetition_detection": [],
    "return_prompt_text": Instead("return_token_ids", [False]),
    "return_tokens_as_token_ids": Instead("return_token_ids", [False]),
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "vllm_xargs": Instead("logit_processor_params", [{}]),
    "watermarking": [False],
    # SGLang's.
    "custom_logit_processor": Instead("logit_processor"),
    "custom_params": Instead("logit_processor_params", [{}]),
    "extra_key": Instead("cache_salt", [""]),
    "lora_path": Instead("model", [""]),
    "no_stop_trim": Instead("include_stop_str_in_output", [False]),
    "return_hidden_states": Instead("hidden_states_from", [False]),
    "return_routed_experts": [False],
    "routed_dp_rank": Instead("data_parallel_rank"),
    "session_params": Instead("session_id", [{}]),
    "stop_regex": Instead("stop", [[]]),
}
