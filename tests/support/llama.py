"""Tiny random text-only Llamas: transformers' model, and its GGUF as llama.cpp's converter lays one out."""

import json
import re

import gguf
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

from support.files import write

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXT = "In 2024 they'd sold 1234 apples,  and   we're told I'LL buy 56 more!\n\n  Crème brûlée: 7.25 €\t(twice)"


def train_tokenizer(*, split_digits):
    """GPT-2's splitting as the library has it built in, and with `split_digits` SmolLM's."""
    tokenizer = Tokenizer(models.BPE())
    # The merges are learnt without any splitting, so that a wrong cut shows in the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT[start : start + 3] for start in range(len(TEXT))], trainer)
    digits = [pre_tokenizers.Digits(individual_digits=True)] * split_digits
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


TOKENIZER = train_tokenizer(split_digits=True)


def vocabulary_keys(tokenizer=TOKENIZER):
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


@torch.no_grad()
def make(out, keys=None, tensors=None, dtype=torch.float16, architecture="llama", **settings):
    """Write a file, and return the model in it. `settings` go to `LlamaConfig`."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, **sizes | {"vocab_size": TOKENIZER.get_vocab_size()} | settings)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, weight in model.named_parameters():  # A tied output is not listed.
        values = torch.rand_like(weight) + 0.5 if weight.ndim == 1 else torch.randn_like(weight) * 0.12
        data = weight.copy_(values.half())
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored[names.get_name(name, try_suffixes=[".weight"])] = (data.to(dtype) if data.ndim == 2 else data).numpy()
    own = {
        "llama.block_count": 2,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    keys = vocabulary_keys() | {"general.architecture": architecture} | own | (keys or {})
    write(out, {re.sub(r"^llama\b", architecture, key): value for key, value in keys.items()}, stored | (tensors or {}))
    return model
