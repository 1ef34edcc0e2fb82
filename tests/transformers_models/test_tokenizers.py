"""The tokenizers that come from SentencePiece, and Qwen's."""

import io
import math
from pathlib import Path

import pytest
import sentencepiece
from gguf import TokenType
from transformers import GemmaTokenizer, T5Tokenizer

from mllama_gguf import GGUFError, load_text_encoder
from mllama_gguf.loaders import Metadata
from mllama_gguf.transformers.tokenizer import make_tokenizer
from support import encoders, llama

TEXTS = ["a cat on the mat", " that  cat\n\nsat ", "Crème 猫 🙂", ""]


def tokenizer_of(file):
    return load_text_encoder(file, device="cpu")[1]


@pytest.mark.parametrize(("family", "extra_ids"), [("t5", 100), ("umt5", 300)])
def test_t5_gives_the_ids_of_transformers(made, family, extra_ids):
    keys = encoders.t5_vocabulary(0)
    vocabulary = list(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.scores"], strict=True))
    vocabulary += [(f"<extra_id_{number}>", 0.0) for number in reversed(range(extra_ids))]
    ours, theirs = tokenizer_of(made(family)[0]), T5Tokenizer(vocab=vocabulary, extra_ids=extra_ids)
    texts = [*TEXTS, "a <extra_id_0> on<extra_id_99></s>", "[PAD175]"]
    options = {"padding": "max_length", "max_length": 16, "truncation": True}
    assert dict(ours(texts, **options)) == dict(theirs(texts, **options))
    assert ours.model_max_length == 512


def test_umt5_spells_unknown_characters_in_bytes_as_sentencepiece_does(tmp_path):
    options = {"vocab_size": 300, "hard_vocab_limit": False, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "byte_fallback": True}
    lines, model = iter(["a cat on the mat", "that cat sat", "< 0 x 4 1 >"]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(theirs))
    kinds = {TokenType.CONTROL: theirs.is_control, TokenType.UNKNOWN: theirs.is_unknown, TokenType.BYTE: theirs.is_byte}
    keys = {
        "model": "t5",
        "tokens": [theirs.id_to_piece(index) for index in ids],
        "scores": [theirs.get_score(index) for index in ids],
        "token_type": [next((kind for kind, has in kinds.items() if has(index)), TokenType.NORMAL) for index in ids],
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.architecture": "t5encoder"}
    (ours := make_tokenizer(Metadata(Path("m.gguf"), keys), is_umt5=True)).save_pretrained(tmp_path)
    texts = ["a cat on the mat", "Crème 猫🙂at", "🙂", "a <0x41>"]
    for each in ours, type(ours).from_pretrained(tmp_path):
        assert each(texts).input_ids == theirs.encode(texts, add_eos=True)
        assert each.batch_decode(each(texts).input_ids, skip_special_tokens=True) == texts


def test_gemma_merges_by_score_and_falls_back_to_bytes(made):
    ours = tokenizer_of(made("gemma2")[0])
    assert ours.tokenize("<start_of_turn>a cat   é\n") == [
        *("<start_of_turn>", "a", "▁cat", "▁▁", "▁", "<0xC3>", "<0xA9>", "\n")
    ]
    assert ours.batch_decode(ours(TEXTS).input_ids, skip_special_tokens=True) == TEXTS
    assert ours(["a", ""], padding=True).input_ids[1] == [0, 2]
    assert ours.padding_side == GemmaTokenizer.padding_side


@pytest.mark.parametrize("score", [math.nan, -math.inf])
@pytest.mark.parametrize("architecture", ["t5encoder", "gemma2"])
def test_a_score_that_is_not_finite(architecture, score):
    keys = encoders.gemma_vocabulary() if architecture == "gemma2" else encoders.t5_vocabulary(0)
    keys["tokenizer.ggml.scores"][9] = score
    with pytest.raises(GGUFError, match=rf"m\.gguf: .*the score of token 9 is {score}"):
        make_tokenizer(Metadata(Path("m.gguf"), keys | {"general.architecture": architecture}))


@pytest.mark.parametrize("family", ["qwen3", "qwen2vl"])
def test_qwen_reads_its_template_and_composes_accents(made, family):
    ours = tokenizer_of(made(family)[0])
    text = ours.apply_chat_template([{"role": "user", "content": "7"}], tokenize=False)
    assert ours(text).input_ids == llama.TOKENIZER.encode("<|im_start|>user\n7<|im_end|>\n").ids
    assert ours("e\N{COMBINING GRAVE ACCENT}").input_ids == ours("è").input_ids
    assert ours(["7", ""], padding=True).input_ids[1] == [0]
