"""A file's vocabulary as one of transformers' tokenizers."""

from transformers import PreTrainedTokenizerFast

from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.tokenizer import Tokenizer


def make_tokenizer(keys: Metadata) -> PreTrainedTokenizerFast:
    ours = Tokenizer(keys)
    roles = {"bos_token": ours.bos_id, "eos_token": ours.eos_id, "pad_token": ours.eos_id}
    return PreTrainedTokenizerFast(
        tokenizer_object=ours.standalone(keys),
        model_max_length=keys.get("llama.context_length", int, 0) or None,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # A prompt that spells one is only text.
        clean_up_tokenization_spaces=False,
        **{role: ours.tokens[token] for role, token in roles.items() if token is not None},
    )
