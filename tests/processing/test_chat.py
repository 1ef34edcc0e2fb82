import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf.loaders import Metadata
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.messages import Turn, read_messages
from mllama_gguf.processing.tokenizer import Tokenizer
from support import noise_for, tiny
from support.files import rewrite
from toy.vocabulary import CHAT_TEMPLATE

TOKENIZER = Tokenizer(load_checkpoint(tiny.F16).metadata)
METAS_WORDS = "Prompting with images is incompatible with system messages."


def refusing(words):
    return f"{{% if messages[0].role == 'system' %}}{{{{ raise_exception('{words}') }}}}{{% endif %}}{CHAT_TEMPLATE}"


def spelled(ids):
    return tiny.TOKENIZER.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("template", ["", CHAT_TEMPLATE], ids=["built in", "template"])
@given(st.lists(st.sampled_from(["<|image|>", "<|eot_id|>", "<", "|eot_id|>", "{{ 7 }}", "\U000f0000", "é"])))
def test_text_stays_text(template, parts):
    ids = encode_chat([Turn("user", [None, *parts])], TOKENIZER, template)
    special = [TOKENIZER.tokens[index] for index in ids if index in TOKENIZER.special.values()]
    header = ["<|start_header_id|>", "<|end_header_id|>"]
    assert special == ["<|begin_of_text|>", *header, "<|image|>", "<|eot_id|>", *header]
    assert f"<|image|>{''.join(parts)}<|eot_id|>" in spelled(ids)


@pytest.mark.parametrize("template", ["{{ bos_token }}Q: {{ messages[0].content }}", "Q: {{ messages[0].content }}"])
def test_the_template_of_the_file_is_used_with_one_bos(load, tmp_path, template):
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": True}
    pipe = load(rewrite(tiny.F16, tmp_path / "m", keys))
    prompt = pipe.processor.prompter.from_messages([{"role": "user", "content": "Hi"}], [], None)
    assert spelled(prompt.ids) == "<|begin_of_text|>Q: Hi"


@pytest.mark.parametrize("text", ["Hi", "<|begin_of_text|>Hi"])
def test_raw_text_gets_one_bos(pipe, text):
    assert spelled(pipe.processor(text=text)["input_ids"][0].tolist()) == "<|begin_of_text|>Hi"


def test_a_template_that_refuses_a_system_message_with_an_image():
    turns = [Turn("system", ["Be brief."]), Turn("user", [None, "What?"])]
    assert encode_chat(turns, TOKENIZER, refusing(METAS_WORDS)) == encode_chat(turns, TOKENIZER, CHAT_TEMPLATE)
    for some in turns, turns[:1]:  # Any other refusal is meant.
        with pytest.raises(ValueError, match="No system"):
            encode_chat(some, TOKENIZER, refusing("No system."))


def test_a_template_that_knows_no_images():
    turns = [Turn("user", [None, "What?"])]
    with pytest.warns(UserWarning, match="Llama 3's format"):
        assert encode_chat(turns, TOKENIZER, "{{ messages[0].content }}") == encode_chat(turns, TOKENIZER, "")


def test_a_generation_block_is_only_a_mark():
    template = "{%- generation -%} {{ messages[0].content }}{% endgeneration %}"
    assert spelled(encode_chat([Turn("user", ["Hi"])], TOKENIZER, template)) == "Hi"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% if %}"])
def test_a_template_runs_in_the_sandbox_and_its_failure_is_named(template):
    with pytest.raises(ValueError, match="chat template failed"):
        encode_chat([Turn("user", ["Hi"])], TOKENIZER, template)


def test_images_come_from_parts_or_fill_their_places():
    parts = [
        {"type": "image_url", "image_url": {"url": "a"}},
        {"type": "image"},
        {"type": "text", "text": "Hi"},
        {"type": "image", "path": "c"},
    ]
    turns, images = read_messages([{"role": "user", "content": parts}], ["b"], "Be brief.")
    assert turns == [Turn("system", ["Be brief."]), Turn("user", [None, None, "Hi", None])]
    assert images == ["a", "b", "c"]


def test_an_image_with_no_place_opens_the_last_user_turn():
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    turns, images = read_messages(messages, ["a"], None)
    assert [turn.parts for turn in turns] == [["Hi"], ["Hi"], [None, "Hi"]]
    assert images == ["a"]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        (["Hi"], "role"),
        ([{"role": "<|eot_id|>", "content": "Hi"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": "Hi", "images": ["a"]}], "'images'"),
        ([{"role": "user", "content": [{"type": "audio"}]}], "audio"),
        ([{"role": "user", "content": [{"type": "image"}]}], "places for 1 images, but 0"),
    ],
)
def test_bad_messages_are_named(pipe, messages, message):
    with pytest.raises(ValueError, match=message):
        pipe(messages=messages)


def test_raw_text_needs_a_token_for_each_image(pipe):
    with pytest.raises(ValueError, match=r"0 <\|image\|> tokens, but 1"):
        pipe("Hi", noise_for(1, 1), raw=True)


def test_casting_the_inputs_leaves_ids_and_masks(pipe):
    inputs = pipe.processor(text="<|image|>Hi", images=noise_for(1, 1))
    for cast in inputs.to(torch.bfloat16), inputs.to("meta", torch.bfloat16), inputs.to(dtype=torch.bfloat16):
        assert {name: each.dtype for name, each in cast.items()} == {
            name: torch.bfloat16 if name == "pixel_values" else torch.long for name in inputs
        }
        assert len({each.device for each in cast.values()}) == 1
    assert all(each.is_meta for each in inputs.to(device="meta").to(torch.half).values())


def test_a_fine_tunes_added_tokens_are_encoded_as_the_library_does(tmp_path):
    keys, added = load_checkpoint(tiny.F16).metadata.values, ["<box>", "</box>", "[x]", "<|meant_as_control|>"]
    more = {
        "tokenizer.ggml.tokens": keys["tokenizer.ggml.tokens"][: tiny.TOKENIZER.get_vocab_size()] + added,
        "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"][: tiny.TOKENIZER.get_vocab_size()] + [4] * 4,
    }
    ours = Tokenizer(Metadata(tmp_path, keys | more))
    theirs = tokenizers.Tokenizer.from_str(tiny.TOKENIZER.to_str())
    theirs.add_tokens(added[:3])
    text = "a <box>1</box>[x] <box <|meant_as_control|>"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids
    assert theirs.token_to_id("<box>") in encode_chat([Turn("user", [text])], ours, CHAT_TEMPLATE)
    assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == text
