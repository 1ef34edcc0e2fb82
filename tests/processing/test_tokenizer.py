"""Vocabularies other than Llama 3's. `benchmarks/agreement.py` compares every splitting with llama.cpp's."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken

from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.pre_tokenizers import SPLITTINGS
from mllama_gguf.processing.tokenizer import Tokenizer
from support import llama

texts = st.lists(st.sampled_from([*llama.TEXT, "'re", "   ", "234"]) | st.characters(codec="utf-8")).map("".join)


def ours(oracle=llama.TOKENIZER, **changes):
    changes = {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    return Tokenizer(Metadata(Path("m.gguf"), llama.vocabulary_keys(oracle) | changes))


PAIRS = [
    (ours(oracle, pre=pre), oracle)
    for pre, oracle in (("smollm", llama.TOKENIZER), ("gpt-2", llama.train_tokenizer(split_digits=False)))
]


@given(texts)
@example(llama.TEXT)
def test_ids_equal_the_original_tokenizers(text):
    for tokenizer, oracle in PAIRS:
        assert tokenizer.encode(text) == oracle.encode(text).ids


@pytest.mark.filterwarnings("ignore:.*does not name its pre-tokenizer")
@pytest.mark.parametrize("pre", SPLITTINGS)
def test_no_splitting_loses_text(pre):
    tokenizer, text = ours(pre=pre), f"{llama.TEXT} 中文 한국어 \r\n\x00 a/b 👩‍🔬  "
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == text


def test_added_tokens_match_in_text_unless_they_are_markup():
    oracle = llama.train_tokenizer(split_digits=True)
    oracle.add_tokens([AddedToken("    ", normalized=False), AddedToken("<think>", normalized=False)])
    types = llama.vocabulary_keys(oracle)["tokenizer.ggml.token_type"]
    tokenizer, text = ours(oracle, token_type=[*types[:-2], 4, 4]), "a      b<think>"
    assert tokenizer.encode_raw(text) == oracle.encode(text).ids
    assert tokenizer.encode(text)[:3] == oracle.encode(text).ids[:3]
    assert oracle.token_to_id("<think>") not in tokenizer.encode(text)
    assert b"".join(map(tokenizer.token_bytes, oracle.encode(text).ids)).decode() == text


def test_guesses_are_announced():
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        ours(pre="default")
    with pytest.warns(UserWarning, match="bos_token_id is 4294967295"):
        assert ours(bos_token_id=2**32 - 1).bos_id is None


def test_a_character_that_the_vocabulary_cannot_spell_is_named():
    tokens = [token.replace("~", "<gone>") for token in llama.vocabulary_keys()["tokenizer.ggml.tokens"]]
    with pytest.raises(ValueError, match=r"m\.gguf: .* cannot spell the character U\+007E"):
        ours(tokens=tokens).encode("a~")
