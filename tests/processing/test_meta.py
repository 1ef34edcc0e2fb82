"""Token ids and image spans against Meta's own code, on its full vocabulary."""

import io
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from llama_models.datatypes import (
    BuiltinTool,
    RawMediaItem,
    RawMessage,
    RawTextItem,
    StopReason,
    ToolCall,
    ToolPromptFormat,
)
from llama_models.llama3.chat_format import ChatFormat, create_vision_mask
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from llama_models.llama3.tool_utils import ToolUtils
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mllama_gguf.engine.answer import Answer
from mllama_gguf.loaders import Metadata
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.prompt import image_spans
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.processing.tools import Tools
from mllama_gguf.transformers.tokenizer import make_tokenizer
from support import noise_for


@pytest.fixture(scope="module")
def meta():
    return MetaTokenizer.get_instance()


@pytest.fixture(scope="module")
def keys(meta):
    """Meta's vocabulary as a GGUF file holds it: every split of a token into two others is a merge."""
    words = [meta.model.decode_single_token_bytes(index) for index in range(128000)]
    alphabet = bytes_to_unicode()
    tokens = [word.decode("latin-1").translate(alphabet) for word in words]
    rank = {token: index for index, token in enumerate(tokens)}
    splits = ((token, token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    merges = sorted((rank[token], rank[a], rank[b]) for token, a, b in splits if a in rank and b in rank)
    assert len(merges) == 280147
    special = [name.replace("<|image|>", "<|unused|>") for name in meta.special_tokens] + ["<|image|>"]
    keys = {
        "general.architecture": "mllama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smaug-bpe",
        "tokenizer.ggml.tokens": tokens + special,
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(special),
        "tokenizer.ggml.merges": [f"{tokens[a]} {tokens[b]}" for _, a, b in merges],
        "tokenizer.ggml.eos_token_id": 128009,
    }
    return Metadata(Path("llama"), keys)


@pytest.fixture(scope="module")
def ours(keys):
    return Tokenizer(keys)


def test_every_token_of_the_vocabulary(meta, ours):
    words = [meta.model.decode_single_token_bytes(index) for index in range(128000)]
    assert [ours.token_bytes(index) for index in range(128000)] == words
    texts = [word.decode(errors="replace") for word in words]
    texts += ["".join(texts[start::997]) for start in range(997)]
    assert [ours.encode(text) for text in texts] == [meta.model.encode_ordinary(text) for text in texts]


# The two regular-expression engines may know different versions of Unicode, so new characters are left out.
@given(st.text(st.characters(max_codepoint=0x52F) | st.sampled_from(" \n\r\t'#0s日本語🙂\u2028\u3000"), max_size=200))
@example("### It's 12345,  they'LL say:\r\n\n\t #include <|eot_id|><|image|>")
def test_any_text(meta, ours, text):
    assert ours.encode(text) == meta.encode(text, bos=False, eos=False)


def test_the_text_encoders_tokenizer(meta, keys):
    tokenizer = make_tokenizer(keys)
    texts = ["### It's 12345,  they'LL say:\r\n\n\t #include <|eot_id|> 日本語🙂", ""]
    texts += [meta.decode(list(range(start, 128000, 1999))) for start in range(99)]
    assert tokenizer(texts).input_ids == [meta.encode(text, bos=True, eos=False) for text in texts]
    assert tokenizer("", padding="max_length", max_length=3).input_ids == [128000, 128009, 128009]


def test_stop_tokens_are_found_by_name(meta, ours):
    assert ours.stop_ids == set(meta.stop_tokens) == {128001, 128008, 128009}


def test_the_built_in_chat_format(meta, ours):
    noise_for(1, 1).save(data := io.BytesIO(), "PNG")
    turns = [
        Turn("system", ["Be brief. "]),
        Turn("user", [None, "Describe this image in two sentences"]),
        Turn("assistant", ["\nNoise <|eot_id|>"]),
        Turn("user", ["And", None, None, " these?"]),
    ]
    messages = [
        RawMessage(role=role, content=[RawMediaItem(data=data) if p is None else RawTextItem(text=p) for p in parts])
        for role, parts, _ in turns
    ]
    assert encode_chat(turns, ours, "") == ChatFormat(meta).encode_dialog_prompt(messages).tokens


@given(st.lists(st.sampled_from([0, 1]), max_size=12))
def test_image_spans(ids):
    want = [(start, len(ids) if stop == -1 else stop) for start, stop in create_vision_mask(ids, 1)]
    assert [(span.start, min(span.stop, len(ids))) for span in image_spans(ids, 1)] == want


@pytest.mark.parametrize("form", ToolPromptFormat)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("tide", {"port": "Brest, 日本", "days": [1, 2.5], "metric": True, "since": None}),
        ("tide", {}),
        *((tool, {"query": "tides (today)"}) for tool in BuiltinTool if tool != BuiltinTool.code_interpreter),
        (BuiltinTool.code_interpreter, {"code": "for n in [6]:\n    print(n * 7)\n"}),
    ],
)
def test_calls_as_meta_writes_and_reads_them(meta, ours, form, name, arguments):
    said = ToolUtils.encode_tool_call(ToolCall(call_id="", tool_name=name, arguments=arguments), form)
    tokens = meta.encode(f"<|python_tag|>{said}<|eom_id|>", bos=False, eos=False, allowed_special="all")
    (want,) = ChatFormat(meta).decode_assistant_message(tokens, StopReason.end_of_message).tool_calls
    tools = Tools.parse([{"name": each} for each in ("tide", *BuiltinTool.__members__)], None)
    answer = Answer(ours, 99, (), tools=tools)
    assert "".join(map(answer.add, tokens)) == ""
    (call,) = answer.tool_calls
    assert (call.name, call.arguments) == (getattr(want.tool_name, "value", want.tool_name), want.arguments)
