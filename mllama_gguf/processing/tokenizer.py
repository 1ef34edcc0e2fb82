"""Byte-level BPE, built from the vocabulary in a file."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, processors

from mllama_gguf.errors import InputError, warn_once
from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.pre_tokenizers import LLAMA_3, SPLITTINGS, Splitting, pre_tokenizer

BOS, IMAGE, PYTHON_TAG = "<|begin_of_text|>", "<|image|>", "<|python_tag|>"
END_OF_TURN, START_HEADER, END_HEADER = "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"
_LLAMA_3_TOKENS = (BOS, END_OF_TURN, START_HEADER, END_HEADER)
# Files often list only one of the tokens that end an answer.
_STOPS = ("<|end_of_text|>", "<|eom_id|>", END_OF_TURN, "<|endoftext|>", "<|im_end|>", "<end_of_turn>", "<eos>")
# Added tokens that are a conversation's markup or padding, though the file does not call them control tokens.
_MARKUP = re.compile(
    r"<[|\N{FULLWIDTH VERTICAL LINE}].*>|</?(s|unk|pad|think|tool_call|tool_response)>|\[(PAD\d*|/?INST)\]", re.DOTALL
)

# The vocabulary spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, keys: Metadata) -> None:
        if (kind := keys.get("tokenizer.ggml.model", str)) != "gpt2":
            what = "SentencePiece" if kind == "llama" else f"{kind!r:.80}"
            raise keys.error(f"the tokenizer is {what}, and only byte-level BPE is supported")
        self.path = keys.path
        self.tokens = keys.get_list("tokenizer.ggml.tokens", str)
        types = keys.get_list("tokenizer.ggml.token_type", int)
        if len(types) != len(self.tokens):
            raise keys.error(f"the vocabulary has {len(self.tokens)} tokens but {len(types)} token types")

        ordinary: dict[str, int] = {}
        self._added: dict[str, int] = {}  # Plain text that is matched before words are cut, such as <box>.
        self.special: dict[str, int] = {}
        for index, (token, token_type) in enumerate(zip(self.tokens, types, strict=True)):
            if token_type == TokenType.NORMAL:
                ordinary[token] = index
            elif token and token_type != TokenType.UNUSED:
                plain = token_type == TokenType.USER_DEFINED and not _MARKUP.fullmatch(token)
                (self._added if plain else self.special)[token] = index
        self._silent = frozenset(index for index in self.special.values() if types[index] != TokenType.USER_DEFINED)
        self._special_pattern, self._added_pattern = _any_of(self.special), _any_of(self._added)
        self._lost_bytes = frozenset(byte for spelling, byte in _BYTES.items() if spelling not in ordinary)

        if keys.get("general.architecture", str) == "mllama":
            for token in (*_LLAMA_3_TOKENS, IMAGE):
                if token not in self.special:
                    raise keys.error(f"the vocabulary lacks the special token {token}")
        self.is_llama_3 = self.special.keys() >= set(_LLAMA_3_TOKENS)
        splitting = self._splitting(keys)
        self._bpe = _build(keys, ordinary, splitting)

        self.image_id = self.special.get(IMAGE) if keys.get("general.architecture", str) == "mllama" else None
        self.bos_id = self.special[BOS] if self.is_llama_3 else named_id(keys, "bos")
        self.eos_id = named_id(keys, "eos")
        self.end_of_turn_id = self.special[END_OF_TURN] if self.image_id else self.eos_id
        self.pad_id = self.special.get("<|finetune_right_pad_id|>", self.special.get(END_OF_TURN, self.eos_id or 0))
        # Ollama's converter writes false for Llama 3, which was trained with one.
        self.adds_bos = self.is_llama_3 or keys.get("tokenizer.ggml.add_bos_token", bool, splitting.adds_bos)
        self.stop_ids = stop_ids(keys, self.special)

    def standalone(self, keys: Metadata) -> tokenizers.Tokenizer:
        """All of this as one of the library's tokenizers, for transformers to wrap. `keys` are those it came from."""
        bpe = _build(keys, {token: index for index, token in enumerate(self.tokens)}, self._splitting(keys))
        bpe.add_tokens([AddedToken(token, normalized=False) for token in self._added])
        bpe.add_special_tokens([AddedToken(token, normalized=False) for token in self.special])
        if self.adds_bos and self.bos_id is not None:
            bos = {"id": "BOS", "ids": [self.bos_id], "tokens": [self.tokens[self.bos_id]]}
            bpe.post_processor = processors.TemplateProcessing("BOS $A", "BOS $A BOS:1 $B:1", [bos])
        return bpe

    def for_grammars(self) -> str:
        """A `tokenizer.json` in which all but the ordinary tokens are special, under names that no text has."""
        described = json.loads(self._bpe.to_str())
        vocabulary = described["model"]["vocab"]
        others = {f"<|token {index}|>": index for index in set(range(len(self.tokens))) - set(vocabulary.values())}
        vocabulary |= others
        bpe = tokenizers.Tokenizer.from_str(json.dumps(described))
        bpe.add_special_tokens(list(others))
        return bpe.to_str()

    def added_text_ids(self) -> set[int]:
        """The tokens that add text to an answer, though they are not ordinary ones."""
        return {*self._added.values(), *self.special.values()} - self._silent

    def _splitting(self, keys: Metadata) -> Splitting:
        name = keys.get("tokenizer.ggml.pre", str, "default")
        # Converters name the splitting by a hash, and miss Llama 3's when a fine-tune adds a token.
        if self.is_llama_3 and name in ("default", "smaug-bpe"):
            return LLAMA_3
        if name not in SPLITTINGS:
            raise keys.error(f"the pre-tokenizer {name!r:.80} is not supported, only {', '.join(SPLITTINGS)}")
        if name == "default":
            warn_once(f"{keys.path} does not name its pre-tokenizer. Guessing as llama.cpp does may cost accuracy.")
        return SPLITTINGS[name]

    def encode(self, text: str) -> list[int]:
        """Ids of ordinary tokens only, even where the text spells a special one."""
        return _encode_around(text, self._added_pattern, self._added, self._encode_words)

    def _encode_words(self, text: str) -> list[int]:
        data = text.encode()  # Names a lone surrogate, which the library would only call a wrong type.
        if self._lost_bytes and not self._lost_bytes.isdisjoint(data):  # The library would leave them out.
            character = next(each for each in text if not self._lost_bytes.isdisjoint(each.encode()))
            raise InputError(
                f"{self.path}: the vocabulary cannot spell the character U+{ord(character):04X}. Remove it from the "
                "text."
            )
        return self._bpe.encode(text).ids

    def encode_raw(self, text: str, restore: dict[int, str] | None = None) -> list[int]:
        """Ids with special tokens honoured. `restore` translates the text between them first."""
        return _encode_around(
            text, self._special_pattern, self.special, lambda piece: self.encode(piece.translate(restore or {}))
        )

    def spelling(self, token_id: int) -> bytes:
        """As `token_bytes`, except that a control token has its name."""
        return self.tokens[token_id].encode() if token_id in self._silent else self.token_bytes(token_id)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to an answer: perhaps part of a character, and nothing for a control token."""
        if token_id in self._silent or token_id >= len(self.tokens):
            return b""
        token = self.tokens[token_id]
        if token in self.special or token in self._added or not _BYTES.keys() >= set(token):
            return token.encode()
        return bytes(_BYTES[character] for character in token)


def named_id(keys: Metadata, role: str) -> int | None:
    if (key := f"tokenizer.ggml.{role}_token_id") not in keys.values:
        return None
    if not 0 <= (token := keys.get(key, int)) < len(keys.get_list("tokenizer.ggml.tokens", str)):
        warn_once(f"{keys.path}: {key} is {token}, outside the vocabulary, and is ignored.")
        return None
    return token


def stop_ids(keys: Metadata, special: Mapping[str, int]) -> frozenset[int]:
    """The tokens that end an answer."""
    stops = [*map(special.get, _STOPS), *(named_id(keys, role) for role in ("eos", "eot", "eom"))]
    stops += keys.get_list("tokenizer.ggml.eos_token_ids", int, [])
    return frozenset(stop for stop in stops if stop is not None)


def _build(keys: Metadata, vocabulary: dict[str, int], splitting: Splitting) -> tokenizers.Tokenizer:
    merges = keys.get_list("tokenizer.ggml.merges", str)
    # The library panics on a merge that is longer than every token.
    if (unfit := next((merge for merge in merges if merge.replace(" ", "", 1) not in vocabulary), None)) is not None:
        raise keys.error(f"the merges do not fit the vocabulary: it has no token for {unfit!r:.80}")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    try:
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, ignore_merges=splitting.whole_words))
    except Exception as error:  # The library raises nothing narrower.
        raise keys.error(f"the merges do not fit the vocabulary ({error})") from None
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizer(splitting), decoders.ByteLevel()
    return bpe


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, or with none, nothing."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _encode_around(
    text: str, pattern: re.Pattern[str], tokens: dict[str, int], encode: Callable[[str], list[int]]
) -> list[int]:
    ids = []
    for index, piece in enumerate(pattern.split(text)):
        ids += [tokens[piece]] if index % 2 else encode(piece)
    return ids
