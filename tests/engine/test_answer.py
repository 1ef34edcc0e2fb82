import pytest
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf.engine.answer import Answer
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.processing.tokenizer import Tokenizer
from support import tiny

TOKENIZER = Tokenizer(load_checkpoint(tiny.F16).metadata)  # A token is one byte.


def stream(text, stops=(), limit=1000):
    answer, pieces = Answer(TOKENIZER, limit, stops), []
    tokens = iter(TOKENIZER.encode_raw(text))
    while not answer.finish_reason:
        pieces.append(answer.add(next(tokens)))
    assert "".join(pieces) == answer.text
    return [piece for piece in pieces if piece], answer


def test_a_character_is_never_split():
    assert stream("é日🙂<|eot_id|>")[0] == ["é", "日", "🙂"]
    assert stream("é🙂", limit=4)[0] == ["é"]


@given(st.text("ab🙂", max_size=12), st.text("ab🙂", min_size=1, max_size=3))
def test_a_stop_string_never_shows(text, stop):
    assert stream(f"{text}<|eot_id|>", [stop])[1].text == text.partition(stop)[0]


def test_text_is_held_only_while_it_could_be_a_stop_string():
    pieces, answer = stream("aEb.ENDc", ["END", "zz"])
    assert (pieces, answer.finish_reason, len(answer.tokens)) == (["a", "Eb", "."], "stop", 7)
    pieces, answer = stream("aEN", ["END"], limit=3)
    assert (pieces, answer.finish_reason) == (["a", "EN"], "length")


@pytest.mark.parametrize("end", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"])
def test_a_stop_token_is_in_the_tokens_but_not_the_text(end):
    answer = stream(f"a<|start_header_id|>{end}b", limit=3)[1]
    assert (answer.text, answer.finish_reason, answer.tokens[-1]) == ("a", "stop", TOKENIZER.special[end])


def test_a_stop_string_that_spells_a_control_token_stops_at_that_token():
    answer = Answer(TOKENIZER, 9, ["<|start_header_id|>"])
    answer.add(TOKENIZER.special["<|start_header_id|>"])
    assert (answer.finish_reason, answer.text) == ("stop", "")
