"""Tiny random text encoders: transformers' dense model, and its packed GGUF as llama.cpp's converter lays one out."""

import string

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Q
from gguf import TokenType

from support import llama
from support.files import write

FAMILIES = ["t5", "umt5", "qwen3", "qwen2vl", "gemma2", "gemma3"]
WORDS = ["▁a", "▁cat", "▁on", "▁the", "▁mat", "at", "▁c"]
LETTERS = ["▁", *string.ascii_letters, *string.digits, *".,'"]


def _piece_keys(kind, typed):
    return {
        "tokenizer.ggml.model": kind,
        "tokenizer.ggml.tokens": list(typed),
        "tokenizer.ggml.scores": [-1.0 - index / 100 for index in range(len(typed))],
        "tokenizer.ggml.token_type": [int(each) for each in typed.values()],
    }


def t5_vocabulary(unused):
    typed = {"<pad>": TokenType.CONTROL, "</s>": TokenType.CONTROL, "<unk>": TokenType.UNKNOWN}
    typed |= dict.fromkeys(WORDS + LETTERS, TokenType.NORMAL)
    typed |= {f"[PAD{len(typed) + index}]": TokenType.UNUSED for index in range(unused)}
    return _piece_keys("t5", typed) | {"tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.padding_token_id": 0}


def gemma_vocabulary():
    typed = dict.fromkeys(["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>"], TokenType.CONTROL)
    typed |= dict.fromkeys(["\n", "  "], TokenType.USER_DEFINED)
    typed |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    return _piece_keys("llama", typed | dict.fromkeys(WORDS + LETTERS, TokenType.NORMAL))


@torch.no_grad()
def _write(path, model, architecture, keys, qtype):
    """Give `model` random weights that `qtype` holds exactly, and write them under the `gguf` package's names."""
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stored = gguf.get_tensor_name_map(arch, keys[f"{architecture}.block_count"]), {}
    generator, is_gemma = torch.Generator().manual_seed(0), architecture.startswith("gemma")
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 2 and "relative_attention_bias" not in name:
            scale = 0.25 if name.endswith(".q.weight") else 1  # T5 does not scale its attention scores.
            kind = Q.F16 if weight.shape[1] % gguf.GGML_QUANT_SIZES[qtype][0] else qtype
            data = gguf.quantize((values * scale * weight.shape[1] ** -0.5).numpy(), kind)
            entry, values = (data, kind), torch.from_numpy(gguf.dequantize(data, kind).copy())
        else:
            entry = (values * 0.2 + name.endswith("norm.weight")).numpy()
            values = torch.from_numpy(entry) - int(is_gemma)
        weight.copy_(values)
        name = name.replace("language_model.", "")
        stored[names.get_name(name, try_suffixes=[".weight", ".bias"])] = entry
    write(path, keys | {"general.architecture": architecture}, stored)
    return model.eval().requires_grad_(False)


def write_t5(path, width=64, *, umt5=False, qtype=Q.Q8_0, architecture="t5encoder"):
    """Write an encoder with its tokenizer, and return the dense model. Rows that no block fits are in F16."""
    keys = t5_vocabulary(304 if umt5 else 104)
    sizes = {"d_model": width, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 2}
    kind = transformers.UMT5EncoderModel if umt5 else transformers.T5EncoderModel
    config = kind.config_class(vocab_size=len(keys["tokenizer.ggml.tokens"]), feed_forward_proj="gated-gelu", **sizes)
    own = {
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": 96,
        "block_count": 2,
        "attention.head_count": 4,
        "attention.key_length": 16,
        "attention.relative_buckets_count": 32,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    return _write(path, kind(config), architecture, keys, qtype)


def write_decoder(path, family, *, qtype=Q.Q8_0):
    """A Qwen or a Gemma, with its output matrix unless that is tied. Returns the dense model that has it."""
    blocks = 6 if family == "gemma3" else 2  # Enough for both kinds of attention.
    own = {
        "context_length": 2048,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "block_count": blocks,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if family.startswith("gemma"):
        keys = gemma_vocabulary()
    else:
        keys = llama.vocabulary_keys() | {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.padding_token_id": 1}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(keys["tokenizer.ggml.tokens"]), "num_hidden_layers": blocks, "rms_norm_eps": 1e-6}
    rope = {"rope_type": "default", "rope_theta": 5e4}
    if family == "qwen2vl":
        own |= {"rope.freq_base": 5e4, "rope.dimension_sections": [2, 3, 3, 0]}
        text = sizes | {"rope_parameters": rope | {"mrope_section": [2, 3, 3]}, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config={"depth": 0, "hidden_size": 32})
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
        del model.model.visual
    elif family == "qwen3":
        own |= {"rope.freq_base": 5e4, "attention.key_length": 32}
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, head_dim=32, rope_parameters=rope))
    else:
        own |= {"attention.key_length": 32, "attention.sliding_window": 4}
        sizes |= {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
        if family == "gemma2":
            model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes))
        else:
            own |= {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
            config = transformers.Gemma3TextConfig(**sizes, rope_scaling={"rope_type": "linear", "factor": 8.0})
            model = transformers.Gemma3ForCausalLM(config)
    return _write(path, model, family, keys | {f"{family}.{key}": value for key, value in own.items()}, qtype)


def write_encoder(path, family, **options):
    if family.endswith("t5"):
        return write_t5(path, umt5=family == "umt5", **options)
    return write_decoder(path, family, **options)
