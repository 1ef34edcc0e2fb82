"""From `tokenizer.json` and the files beside it to GGUF's keys."""

import json
import unicodedata
from typing import Any

import tokenizers
from gguf import TokenType

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.mllama.convert.config import Config
from mllama_gguf.processing.pre_tokenizers import SPLITTINGS, pre_tokenizer
from mllama_gguf.processing.tokenizer import BOS

# Every family of splittings cuts this in its own way.
_PROBE = (
    "I'LL say they're   camelCase HTMLParser's (naïve) $1234567.89, x2+y=<z>|`a`...\n\n  \tend/of//\n/line \r\n"
    "日本語のtext 한국어 ١٢٣٤ \N{COMBINING ACUTE ACCENT}e\N{COMBINING ACUTE ACCENT}  12  "
)


def vocabulary_keys(folder: Folder, config: Config) -> dict[str, Any]:
    if "tokenizer.json" not in folder.names:
        raise FileNotFoundError(
            f"{folder.label} has no tokenizer.json. Copy the tokenizer's files from its base model."
        )
    content, where = folder.json("tokenizer.json"), folder.fetch("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(where))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{where} is damaged: {error}.") from None
    model, normalizer = content["model"], (content.get("normalizer") or {}).get("type")
    is_bpe = isinstance(tokenizer.model, tokenizers.models.BPE)
    if not is_bpe or "ByteLevel" not in json.dumps(content["pre_tokenizer"]):
        raise ValueError(f"{where}: only byte-level BPE is supported, and not, for one, Llama 2's SentencePiece.")
    if normalizer and content["normalizer"].get("normalizers") != []:
        fault = f"{where} normalizes text ({normalizer}), which GGUF cannot record"
        if tokenizer.normalizer.normalize_str(composed := unicodedata.normalize("NFC", _PROBE)) != composed:
            raise ValueError(f"{fault}. Ordinary text would get other tokens than the model was trained on.")
        warn_of_loss(f"{fault}. Text that is not in that form already may get other tokens.")

    ids, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    rows = config.keys[f"{config.architecture}.vocab_size"]
    if (highest := max(ids.values(), default=0)) >= rows + (8 if config.architecture == "mllama" else 0):
        raise ValueError(f"{where} has {highest + 1} tokens, too many for the model's vocab_size of {rows}.")
    count = max(highest + 1, rows)
    tokens, types = [f"[PAD{index}]" for index in range(count)], [TokenType.UNUSED] * count
    for token, index in ids.items():
        tokens[index], types[index] = token, TokenType.NORMAL
    for index, each in added.items():
        control = each.special or (each.content.startswith("<|") and each.content.endswith("|>"))
        types[index] = TokenType.CONTROL if control else TokenType.USER_DEFINED

    settings = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": _splitting(tokenizer, bool(model.get("ignore_merges")), where),
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]],
    }
    for role, name in ("bos", "bos"), ("eos", "eos"), ("padding", "pad"):
        entry = settings.get(f"{name}_token") or ""
        named = ids.get(str(entry.get("content") if isinstance(entry, dict) else entry))
        found = [named] if named is not None else _ids(config.text.values.get(f"{name}_token_id"), count)
        keys |= {f"{role}_token_id": index for index in found[:1]}
    stops = folder.json("generation_config.json").get("eos_token_id"), config.text.values.get("eos_token_id")
    keys["eos_token_ids"] = sorted({index for each in stops for index in _ids(each, count)})
    keys["add_bos_token"] = BOS in ids or keys.get("bos_token_id") in tokenizer.encode("").ids
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template := chat_template(folder):
        keys["tokenizer.chat_template"] = template
    return keys


def _ids(value: object, count: int) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and 0 <= each < count]


def _splitting(tokenizer: tokenizers.Tokenizer, whole_words: bool, where: object) -> str:
    """The name of the family that cuts text as this tokenizer does, however its patterns are spelled."""
    cuts = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)
    alike = [name for name, each in SPLITTINGS.items() if pre_tokenizer(each).pre_tokenize_str(_PROBE) == cuts]
    if not alike:
        raise ValueError(f"{where}: its pre-tokenizer is none of those that are supported.")
    return min(alike, key=lambda name: SPLITTINGS[name].whole_words != whole_words)


def chat_template(folder: Folder) -> str | None:
    """In transformers' order of preference."""
    if "chat_template.jinja" in folder.names:
        return folder.fetch("chat_template.jinja").read_text(encoding="utf-8")
    template = (folder.json("tokenizer_config.json") | folder.json("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        named = [each for each in template if isinstance(each, dict) and each.get("name") == "default"]
        template = named[0].get("template") if named else None
    return template if isinstance(template, str) else None
