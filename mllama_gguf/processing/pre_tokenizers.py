"""How each family of byte-level BPE tokenizers cuts text into words, under the names of `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt_4(digits: str) -> str:
    return rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # Each cuts the pieces that the last one left.
    whole_words: bool = False  # Whether a word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Where the file does not say.


def pre_tokenizer(splitting: Splitting) -> pre_tokenizers.PreTokenizer:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


LLAMA_3 = Splitting((_gpt_4(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)

_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": LLAMA_3,
    "smaug-bpe dbrx": Splitting(LLAMA_3.patterns),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_gpt_4(r"\p{N}"),)),
    "gpt-2 phi-2 mpt olmo jais trillion": Splitting((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((r"\p{N}", _GPT_2)),
    "tekken pixtral": Splitting((_by_case("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),  # llama.cpp's guess.
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
