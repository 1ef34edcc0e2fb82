"""The fields that vLLM and llama.cpp add to OpenAI's bodies, less those that are honoured."""

# They leave the answer as it is, or matter only beside a field that is refused.
IGNORED = frozenset(
    {"request_id", "priority", "cache_prompt", "id_slot", "include_reasoning", "thinking_token_budget"}
    | {"length_penalty", "early_stopping", "spaces_between_special_tokens", "guided_decoding_backend"}
    | {"mirostat_eta", "mirostat_tau", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
    | {"xtc_threshold", "dynatemp_exponent", "keep_alive", "num_ctx", "num_gpu"}
)

# Each with the values, besides empty ones, that turn it off.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # The prompt.
    **dict.fromkeys(["chat_template", "documents", "prompt_embeds", "mm_processor_kwargs", "media_io_kwargs"], ()),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    # Grammars.
    **dict.fromkeys(["grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
    **dict.fromkeys(["format", "json_schema", "structured_outputs", "structural_tag", "guided_whitespace_pattern"], ()),
    # Sampling.
    **dict.fromkeys(["bad_words", "allowed_token_ids", "logits_processors", "repeat_last_n", "lora", "samplers"], ()),
    **dict.fromkeys(["use_beam_search", "think", "mirostat", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["dynatemp_range", "no_repeat_ngram_size", "top_a"], (0,)),
    **dict.fromkeys(["best_of", "typical_p", "tfs_z"], (1,)),
    "top_n_sigma": (0, -1),
    # Where the answer ends.
    **dict.fromkeys(["stop_token_ids", "repetition_detection"], ()),
    **dict.fromkeys(["ignore_eos", "min_tokens"], (0,)),
    "n_predict": (-1,),
    # The reply.
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "kv_transfer_params", "vllm_xargs"], ()),
    **dict.fromkeys(["include_stop_str_in_output", "return_token_ids", "return_tokens_as_token_ids", "n_probs"], (0,)),
    "skip_special_tokens": (True,),
}
