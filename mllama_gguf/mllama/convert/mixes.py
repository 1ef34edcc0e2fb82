"""Which format each matrix gets. The mixes are llama.cpp's, so that a name means the size that people expect."""

import re

from gguf import GGMLQuantizationType as Q
from gguf import LlamaFileType

from mllama_gguf.mllama.config import TextConfig
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, QuantType

# What most of a file's matrices have.
MIXES = {
    "F16": Q.F16,
    "BF16": Q.BF16,
    "Q8_0": Q.Q8_0,
    "Q6_K": Q.Q6_K,
    "Q5_K_M": Q.Q5_K,
    "Q4_K_M": Q.Q4_K,
    "Q4_0": Q.Q4_0,
    "Q3_K_M": Q.Q3_K,
    "Q2_K": Q.Q2_K,
}
# For rows that 256 does not divide: a format with blocks of 32 that is at least as exact.
_FALLBACKS: dict[QuantType, Q] = {Q.Q2_K: Q.Q4_0, Q.Q3_K: Q.Q4_0, Q.Q4_K: Q.Q5_0, Q.Q5_K: Q.Q5_1, Q.Q6_K: Q.Q8_0}


def mix_named(name: str, keyword: str) -> str:
    if not isinstance(name, str) or name.upper() not in MIXES:
        raise ValueError(f"{keyword} must be one of {', '.join(MIXES)}, got {name!r}.")
    return name.upper()


def file_type(mix: str) -> int:
    return int(LlamaFileType[f"MOSTLY_{mix}"])


def text_type(name: str, mix: str, config: TextConfig, *, tied: bool) -> Q:
    """Errors cost most in the output, the values and the last matrix of each feed-forward network."""
    usual = MIXES[mix]
    if name == ("token_embd.weight" if tied else "output.weight"):
        return usual if usual in (Q.F16, Q.BF16, Q.Q8_0) else Q.Q6_K
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return usual
    layer, layers, role = int(match[1]), config.layers, match[2]
    values, down, out = role in ("attn_v", "cross_attn_v_proj"), role == "ffn_down", role.endswith(("output", "o_proj"))
    if mix in ("Q4_K_M", "Q5_K_M") and (values or down):
        favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return Q.Q6_K if favoured else usual
    if mix == "Q3_K_M" and (values or down or out):
        return Q.Q5_K if (values and layer < 2) or (down and layer < layers // 16) else Q.Q4_K
    if mix == "Q2_K" and (values or down or out):
        return Q.Q4_K if values and config.heads >= 4 * config.kv_heads else Q.Q3_K
    return usual


def vision_type(name: str, mix: str) -> Q:
    """Its embeddings stay floats: the patches' is a convolution in Ollama, and the rest are only looked up."""
    if name == "v.patch_embd.weight" or ("embd" in name and mix != "BF16"):
        return Q.F16
    return MIXES[mix]


def fitting(qtype: QuantType, length: int) -> QuantType:
    """`qtype`, or its fallback for rows of this length."""
    return next(each for each in (qtype, _FALLBACKS.get(qtype, Q.F16), Q.F16) if not length % BLOCK_SIZES[each][0])
