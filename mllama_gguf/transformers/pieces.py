"""SentencePiece vocabularies as the `tokenizers` library's: Unigram for T5, and BPE for Gemma."""

import math
from dataclasses import dataclass
from typing import Self

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mllama_gguf.loaders import Metadata

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
_NEVER = -1e6  # A byte piece's score. The library would otherwise take the text "<0x41>" for that byte.


@dataclass(frozen=True)
class Pieces:
    keys: Metadata
    tokens: list[str]
    scores: list[float]
    types: list[int]

    @classmethod
    def read(cls, keys: Metadata, kind: str) -> Self:
        if (found := keys.get("tokenizer.ggml.model", str)) != kind:
            raise keys.error(f"the tokenizer is {found!r:.80}, and this architecture needs {kind!r}")
        tokens = keys.get_list("tokenizer.ggml.tokens", str)
        scores, types = keys.get_list("tokenizer.ggml.scores", float), keys.get_list("tokenizer.ggml.token_type", int)
        if not len(tokens) == len(scores) == len(types):
            raise keys.error(f"the vocabulary has {len(tokens)} tokens, {len(scores)} scores and {len(types)} types")
        if (index := next((at for at, score in enumerate(scores) if not math.isfinite(score)), None)) is not None:
            raise keys.error(f"the vocabulary is damaged: the score of token {index} is {scores[index]}")
        return cls(keys, list(tokens), scores, list(types))

    def of_type(self, *types: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if token and kind in types]

    def unknown_id(self) -> int:
        """Converters that read `tokenizer_config.json` call it a control token."""
        if TokenType.UNKNOWN in self.types:
            return self.types.index(TokenType.UNKNOWN)
        return token_id(self.keys, "unknown", 3)


def token_id(keys: Metadata, role: str, default: int | None = None) -> int:
    key = f"tokenizer.ggml.{role}_token_id"
    if not 0 <= (index := keys.get(key, int, default)) < len(keys.get_list("tokenizer.ggml.tokens", str)):
        raise keys.error(f"{key} is {index}, outside the vocabulary")
    return index


def unigram(keys: Metadata, extra_ids: int) -> Tokenizer:
    """T5's. The converter writes its `extra_ids` sentinels, which count down, as padding of the vocabulary."""
    pieces = Pieces.read(keys, "t5")
    tokens, types = pieces.tokens, pieces.types
    end = len(tokens)
    while end and types[end - 1] == TokenType.UNUSED:
        end -= 1
    scores = [_NEVER if kind == TokenType.BYTE else score for kind, score in zip(types, pieces.scores, strict=True)]
    vocabulary = list(zip(tokens[:end], scores, strict=False))
    sentinels = [token for token in tokens if token.startswith("<extra_id_")]
    if not sentinels and len(tokens) - end >= extra_ids:
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(extra_ids))]
        vocabulary += [(token, 0.0) for token in sentinels]

    unknown, eos = pieces.unknown_id(), token_id(keys, "eos", 1)
    if max(unknown, eos) >= end:
        raise keys.error("the vocabulary marks its unknown token or its end token as unused")
    tokenizer = Tokenizer(models.Unigram(vocabulary, unknown, byte_fallback=TokenType.BYTE in types))
    if _CHARSMAP in keys.values:
        tokenizer.normalizer = _precompiled(keys)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()])
    special = [*pieces.of_type(TokenType.CONTROL, TokenType.UNKNOWN), *sentinels]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    ending = {"id": "EOS", "ids": [eos], "tokens": [tokens[eos]]}
    tokenizer.post_processor = processors.TemplateProcessing("$A EOS", "$A EOS $B EOS", [ending])
    return tokenizer


def _precompiled(keys: Metadata) -> normalizers.Normalizer:
    """SentencePiece's Unicode normalisation: the size of a trie, the trie, and the replacements."""
    data = bytes(byte & 0xFF for byte in keys.get_list(_CHARSMAP, int))  # Some files hold signed bytes.
    if not 1024 <= int.from_bytes(data[:4], "little") <= len(data) - 4:  # Or the library would panic.
        raise keys.error(f"{_CHARSMAP} is damaged: its trie does not fit its {len(data)} bytes")
    try:
        return normalizers.Precompiled(data)
    except Exception as error:  # The library raises nothing narrower.
        raise keys.error(f"{_CHARSMAP} is damaged ({error})") from None


def bpe(keys: Metadata) -> Tokenizer:
    """Gemma's. A file has no merges: any two pieces that spell a third merge, in the order of its score."""
    pieces = Pieces.read(keys, "llama")
    if keys.get("tokenizer.ggml.add_space_prefix", bool, False):
        raise keys.error("the tokenizer puts a space before the text, which Gemma's does not")
    tokens = [token.replace(" ", _SPACE) for token in pieces.tokens]  # The converter spells runs of spaces plainly.
    vocabulary = {token: index for index, token in enumerate(tokens)}
    ordinary = [index for index, kind in enumerate(pieces.types) if kind == TokenType.NORMAL]
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[index] for index in sorted(ordinary, key=lambda index: -pieces.scores[index]))
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = tokens[pieces.unknown_id()]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    whole = pieces.of_type(TokenType.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(token.replace(" ", _SPACE), normalized=True) for token in whole])
    special = pieces.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    if keys.get("tokenizer.ggml.add_bos_token", bool, True):
        bos = token_id(keys, "bos", 2)
        start = {"id": "BOS", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", "BOS $A BOS:1 $B:1", [start])
    return tokenizer
