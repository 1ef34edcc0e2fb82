"""Llama 3's byte-level BPE, built from the vocabulary in a file."""

import re

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from mllama_gguf.loaders import Metadata

BOS, IMAGE = "<|begin_of_text|>", "<|image|>"
END_OF_TURN, START_HEADER, END_HEADER = "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"
_STOPS = ("<|end_of_text|>", "<|eom_id|>", END_OF_TURN)  # Old files list only the last.

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMES_OF_WORDS = ("llama-bpe", "llama3", "llama-v3", "smaug-bpe")

# The vocabulary spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, keys: Metadata) -> None:
        kind, words = keys.get("tokenizer.ggml.model", str), keys.get("tokenizer.ggml.pre", str, "llama-bpe")
        if kind != "gpt2" or words not in _NAMES_OF_WORDS:
            raise keys.error(f"the tokenizer is {kind!r} with {words!r} splitting, which is not Llama 3's")
        self.tokens = keys.get_list("tokenizer.ggml.tokens", str)
        types = keys.get_list("tokenizer.ggml.token_type", int)
        if len(types) != len(self.tokens):
            raise keys.error(f"the vocabulary has {len(self.tokens)} tokens but {len(types)} token types")

        ordinary: dict[str, int] = {}
        self.special: dict[str, int] = {}
        for index, (token, token_type) in enumerate(zip(self.tokens, types, strict=True)):
            if token_type == TokenType.NORMAL:
                ordinary[token] = index
            elif token and token_type != TokenType.UNUSED:
                self.special[token] = index
        for token in (BOS, IMAGE, END_OF_TURN, START_HEADER, END_HEADER):
            if token not in self.special:
                raise keys.error(f"the vocabulary lacks the special token {token}")
        if not _BYTES.keys() <= ordinary.keys():
            raise keys.error("the vocabulary lacks a token for some bytes")

        self.bos_id, self.image_id = self.special[BOS], self.special[IMAGE]
        self.pad_id = self.special.get("<|finetune_right_pad_id|>", self.special[END_OF_TURN])
        self.stop_ids = frozenset(
            [
                *(self.special[token] for token in _STOPS if token in self.special),
                *keys.get_list("tokenizer.ggml.eos_token_ids", int, []),
                keys.get("tokenizer.ggml.eos_token_id", int, self.special[END_OF_TURN]),
            ]
        )
        self._silent = frozenset(index for index in self.special.values() if types[index] != TokenType.USER_DEFINED)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self.special, key=len)[::-1]))})")

        merges = [merge.partition(" ")[::2] for merge in keys.get_list("tokenizer.ggml.merges", str)]
        try:
            self._bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ordinary, merges, ignore_merges=True))
        except Exception as error:  # The library raises nothing narrower.
            raise keys.error(f"the merges do not fit the vocabulary ({error})") from None
        self._bpe.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )

    def encode(self, text: str) -> list[int]:
        """Ids of ordinary tokens only, even where the text spells a special one."""
        text.encode()  # Names a lone surrogate, which the library would only call a wrong type.
        return self._bpe.encode(text).ids

    def encode_raw(self, text: str, restore: dict[int, str] | None = None) -> list[int]:
        """Ids with special tokens honoured. `restore` translates the text between them first."""
        ids = []
        for index, piece in enumerate(self._special_pattern.split(text)):
            ids += [self.special[piece]] if index % 2 else self.encode(piece.translate(restore or {}))
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to an answer: perhaps part of a character, and nothing for a control token."""
        if token_id in self._silent or token_id >= len(self.tokens):
            return b""
        token = self.tokens[token_id]
        if token in self.special or not _BYTES.keys() >= set(token):
            return token.encode()
        return bytes(_BYTES[character] for character in token)
