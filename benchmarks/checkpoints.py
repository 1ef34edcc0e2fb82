"""Hugging Face checkpoints with random weights, open gates, uneven norms, and a vocabulary of Llama 3's size."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from make_full_size import TILES_BY_ASPECT_ID, vocabulary

SHARD_BYTES = 2 << 30
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT_11B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "eos_token_id": [128001, 128008, 128009],
}


def write_mllama(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> Path:
    config = transformers.MllamaConfig(text_config=dict(text), vision_config={"image_size": 560} | vision)
    with torch.device("meta"):
        model = transformers.MllamaForConditionalGeneration(config)
    spelled = config.to_dict() | {"architectures": [type(model).__name__]}
    spelled["text_config"] |= text  # Ollama reads only the older name of the rope's base.
    return _write(folder, model, spelled, vocabulary()[2])


def write_llama(folder: Path, text: dict[str, Any]) -> Path:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**text))
    return _write(folder, model, model.config.to_dict(), vocabulary()[2][:-1])


def _write(folder: Path, model: torch.nn.Module, config: dict[str, Any], special: list[str]) -> Path:
    folder.mkdir()
    ordinary, merges, _ = vocabulary()
    ids, pairs = {token: index for index, token in enumerate(ordinary)}, [tuple(merge.split()) for merge in merges]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=True))
    steps = pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps]), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))

    torch.manual_seed(0)
    pool, shard, places = torch.randn(1 << 24).bfloat16(), {}, {}
    named = list(model.named_parameters())
    for count, (name, parameter) in enumerate(named, start=1):
        if model.config.model_type == "mllama":  # The names of Meta's repositories.
            name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
            name = name.replace("lm_head", "language_model.lm_head")
        shard[name] = _values(name, parameter.shape, pool)
        if count == len(named) or sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            save_file(shard, folder / (file := f"model-{count:05}.safetensors"))
            places, shard = places | dict.fromkeys(shard, file), {}
    files = {
        "config.json": config,
        "model.safetensors.index.json": {"weight_map": places},
        "tokenizer_config.json": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "add_bos_token": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def _values(name: str, shape: torch.Size, pool: torch.Tensor) -> torch.Tensor:
    if shape.numel() == 1 or ("norm" in name and name.endswith("weight")):
        return (torch.rand(shape) * 1.5 + 0.25).bfloat16()
    start, count = int(torch.randint(len(pool) // 2, ())), shape.numel()
    values = pool[start : start + count].repeat(count // (len(pool) - start) + 1)[:count].view(shape)
    values *= 0.3 if len(shape) == 1 or ("embed" in name and "patch" not in name) else shape[1:].numel() ** -0.5
    if "tile" in name:  # As in Meta's checkpoints, empty tiles have no embedding.
        for row, tiles in zip(values.view(9, 4, -1), TILES_BY_ASPECT_ID, strict=True):
            row[tiles:] = 0
    return values
