"""Two tiny random MLlamas: as files from Ollama's converter, and as transformers models for an oracle.

The weights come from a seed, so the oracle owes nothing to our reading of the files. To write the files anew:

    PYTHONPATH=examples:tests python -m support.tiny PATH/TO/ollama   # Ollama 0.20.7
"""

import sys
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from tokenizers import Tokenizer, processors
from transformers import MllamaProcessor, PreTrainedTokenizerFast
from transformers.models.mllama.processing_mllama import (
    convert_sparse_cross_attention_mask_to_dense,
    get_cross_attention_token_mask,
)

from toy import ollama
from toy.reference import clear_empty_tiles, corrected_model, image_processor, save_checkpoint, small_config
from toy.vocabulary import CHAT_TEMPLATE, train_tokenizer

DATA = Path(__file__).parent.parent / "data"
F16, Q4_K_M = DATA / "tiny-f16.gguf", DATA / "tiny-q4_k_m.gguf"
TOKENIZER = train_tokenizer(["\n\n"])
CONFIGS = {
    F16: small_config(TOKENIZER, width=64, layers=5, patch_size=14),
    Q4_K_M: small_config(TOKENIZER, width=256, layers=5, patch_size=14),
}
LAYER_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    **{f"cross_attn_{x}_proj": f"cross_attn.{x}_proj" for x in "qkvo"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


@torch.no_grad()
def seeded_model(file):
    """Gates are open and norms uneven: a freshly initialised model hides most mistakes."""
    model = corrected_model(CONFIGS[file]).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        rng = np.random.RandomState(zlib.crc32(name.encode()))
        if parameter.numel() == 1:
            values = rng.uniform(0.4, 0.9, 1) * rng.choice([-1, 1])
        elif "norm" in name and name.endswith("weight"):
            values = rng.uniform(0.5, 1.5, parameter.shape)
        elif parameter.ndim == 1 or ("embed" in name and "patch" not in name):
            values = rng.normal(0, 0.3, parameter.shape)
        else:
            values = rng.normal(0, parameter[0].numel() ** -0.5, parameter.shape)
        parameter.copy_(torch.from_numpy(values.astype(np.float16)))
    clear_empty_tiles(model)
    return model


def oracle(file):
    """The seeded model, with the file's quantized matrices as `gguf` expands them."""
    model = seeded_model(file)
    for tensor in gguf.GGUFReader(file).tensors:
        if tensor.tensor_type.name in ("F32", "F16"):
            continue
        weight = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        match tensor.name.split("."):
            case ["token_embd", _]:
                module = model.model.language_model.embed_tokens
            case ["output", _]:
                module = model.lm_head
            case ["blk", index, name, _]:
                module = model.model.language_model.layers[int(index)].get_submodule(LAYER_NAMES[name])
                if LAYER_NAMES[name].endswith(("q_proj", "k_proj")):
                    weight = weight.view(-1, 32, 2, 256).transpose(1, 2).reshape(weight.shape)
            case _:
                raise AssertionError(tensor.name)
        assert (weight - module.weight).norm() < 0.1 * weight.norm(), tensor.name
        module.weight.copy_(weight)
    return model


def oracle_inputs(ids, images):
    """The inputs for one prompt, made by transformers alone."""
    inputs = {"input_ids": torch.tensor([ids])}
    if images:
        inputs |= image_processor()([images], return_tensors="pt")
        spans = get_cross_attention_token_mask(ids, TOKENIZER.token_to_id("<|image|>"))
        tiles = np.asarray(inputs.pop("num_tiles")).tolist()
        mask = convert_sparse_cross_attention_mask_to_dense([spans], tiles, 4, len(ids))
        inputs["cross_attention_mask"] = torch.from_numpy(mask)
    return inputs


def oracle_processor():
    """transformers' own, with a tokenizer that adds a BOS as Meta's does."""
    bpe, bos = Tokenizer.from_str(TOKENIZER.to_str()), "<|begin_of_text|>"
    bpe.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, bpe.token_to_id(bos))])
    roles = {"bos_token": bos, "eos_token": "<|eot_id|>", "pad_token": "<|finetune_right_pad_id|>"}
    names = ["input_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, padding_side="left", model_input_names=names, **roles)
    tokenizer.chat_template = CHAT_TEMPLATE
    return MllamaProcessor(image_processor(), tokenizer, CHAT_TEMPLATE)


def oracle_logits(model, text, images=()):
    return model(**oracle_inputs(TOKENIZER.encode(text).ids, list(images)), use_cache=False).logits


def oracle_greedy(model, text, images, count):
    """Greedy tokens, with no cache."""
    ids, new = TOKENIZER.encode(text).ids, []
    while len(new) < count and not set(new) & set(CONFIGS[F16]["text_config"]["eos_token_id"]):
        new.append(int(model(**oracle_inputs(ids + new, list(images)), use_cache=False).logits[0, -1].argmax()))
    return new


if __name__ == "__main__":
    for file, quantization in ((F16, None), (Q4_K_M, "q4_K_M")):
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(seeded_model(file), CONFIGS[file], TOKENIZER, Path(folder))
            ollama.convert(sys.argv[1], Path(folder), file, quantization)
