"""The same calls on our processor and on transformers'."""

import copy
import pickle
import warnings

import pytest
import torch

from support import llama, noise_for, tiny

BOS = "<|begin_of_text|>"
WIDE, TALL = noise_for(1, 2), noise_for(3, 1)
TEXTS = [f"{BOS}<|image|>Hi", f"{BOS}Two: <|image|><|image|> Which is the café?"]
PARTS = [{"type": "image", "image": WIDE}, {"type": "text", "text": "What is it?"}]
CHAT = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": [{"type": "text", "text": "A dog"}]}]


@pytest.fixture
def ours(pipe):
    return pipe.processor


@pytest.fixture
def theirs():
    return tiny.oracle_processor()


def assert_same(got, want):
    """Ours leave out the empty tiles but one, and give a place without an image no real tile."""
    assert got.keys() == want.keys()
    for name, tensor in got.items():
        expected = want[name]
        if name == "aspect_ratio_mask":
            expected = expected * (want["aspect_ratio_ids"] > 0)[..., None]
        axis = {"pixel_values": 2, "aspect_ratio_mask": 2, "cross_attention_mask": 3}.get(name)
        torch.testing.assert_close(tensor, expected if axis is None else expected.narrow(axis, 0, tensor.shape[axis]))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("text", [f"{BOS}<|image|>Hi", "<|image|>Hi", f"<|image|>{BOS}Hi", "Hi<|image|>"])
def test_the_bos(ours, theirs, text, special):
    options = {"add_special_tokens": special, "return_tensors": "pt"}
    assert_same(ours(WIDE, text, **options), theirs(WIDE, text, **options))
    assert ours(WIDE, text).input_ids.eq(ours.tokenizer.bos_token_id).sum() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"padding": True},
        {"padding": "longest", "padding_side": "right"},
        {"padding": True, "pad_to_multiple_of": 16},
        {"padding": "max_length", "max_length": 48},
        {"padding": True, "truncation": True, "max_length": 12},
        {"padding": True, "return_attention_mask": True},
    ],
)
def test_a_batch(ours, theirs, options):
    call = {"text": TEXTS, "images": [[WIDE], [TALL, WIDE]], "add_special_tokens": False, "return_tensors": "pt"}
    assert_same(ours(**call, **options), theirs(**call, **options))


def test_every_order_and_nesting_of_the_arguments(ours, theirs, tmp_path):
    WIDE.save(path := str(tmp_path / "wide.png"))
    text = TEXTS[0]
    want = theirs(WIDE, text, add_special_tokens=False, return_tensors="pt")
    for image in WIDE, path, [path], [[WIDE]]:
        for given in text, [text]:
            for got in ours(given, image), ours(image, given), ours(image, text=given), ours(given, images=image):
                assert_same(got, want)
    assert_same(ours(None, "Hi"), ours("Hi"))
    assert_same(ours([TALL, WIDE], TEXTS[1:]), ours(TEXTS[1], [TALL, WIDE]))
    assert_same(ours(WIDE), theirs(WIDE, return_tensors="pt"))
    assert_same(ours(images=[[WIDE], [TALL, WIDE]]), theirs([[WIDE], [TALL, WIDE]], return_tensors="pt"))


def test_the_result_has_attributes(ours):
    inputs = ours(WIDE, TEXTS[0])
    inputs.labels = inputs.input_ids + 1
    for each in inputs.to("cpu"), copy.deepcopy(inputs), pickle.loads(pickle.dumps(inputs)):
        assert torch.equal(each["labels"], each.input_ids + 1)
    assert not hasattr(inputs, "token_type_ids")


@pytest.mark.parametrize("template", ["own", "none"])
@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": True}, {"continue_final_message": True}])
def test_chat_templates(ours, theirs, options, template):
    ours.chat_template = theirs.chat_template if template == "own" else None
    for chat in CHAT, [CHAT, [CHAT[0], *CHAT]]:
        assert ours.apply_chat_template(chat, **options) == theirs.apply_chat_template(chat, **options)
        more = options | {"tokenize": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
        assert torch.equal(ours.apply_chat_template(chat, **more), theirs.apply_chat_template(chat, **more))
        assert_same(*(each.apply_chat_template(chat, return_dict=True, **more) for each in (ours, theirs)))
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    assert ours.tokenizer.apply_chat_template(plain, **options) == theirs.tokenizer.apply_chat_template(
        plain, **options
    )


def test_a_given_template_and_its_variables(ours, theirs):
    options = {"chat_template": "{{ tone }}:{{ messages[0].content }}", "tone": "dry"}
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(chat, **options) == theirs.tokenizer.apply_chat_template(
        chat, tokenize=False, **options
    )


def test_a_message_that_spells_a_special_token(ours):
    chat = [{"role": "user", "content": "<|eot_id|>"}]
    assert ours.apply_chat_template(chat, tokenize=True).eq(ours.tokenizer.eos_token_id).sum() == 1
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(2):
            ours.apply_chat_template([chat, chat])
    assert ["spells a special token" in str(each.message) for each in seen] == [True, True]


def test_leaving_out_the_attention_mask(ours, theirs):
    call = {"text": TEXTS, "images": [[WIDE], [TALL, WIDE]]}
    want = ours(**call)
    del want["attention_mask"]
    torch.testing.assert_close(ours(**call, return_attention_mask=False), want)
    for wanted in False, True:
        got, want = (dict(each.tokenizer("Hi", return_attention_mask=wanted)) for each in (ours, theirs))
        assert got == want


@pytest.mark.parametrize(
    "name", ["truncation_side", "model_max_length", "add_bos_token", "add_eos_token", "split_special_tokens"]
)
def test_a_setting_that_would_do_nothing_is_refused(ours, name):
    for owner in ours, ours.tokenizer:
        with pytest.raises(AttributeError, match=f"{name}.*load_model"):
            setattr(owner, name, 4)
        assert not hasattr(owner, name)


def test_the_bos_and_eos_that_are_set_are_used(ours, theirs):
    options = {"chat_template": "{{ bos_token + messages[0].content + eos_token }}", "return_dict": False}
    for each in ours, theirs:
        each.tokenizer.bos_token, each.tokenizer.eos_token = "<|start_header_id|>", "<|end_of_text|>"
    chat = [{"role": "user", "content": "Hi"}]
    want = theirs.tokenizer.apply_chat_template(chat, **options)
    assert ours.tokenizer.apply_chat_template(chat, **options) == want
    assert ours.tokenizer.encode("Hi") == ours("Hi").input_ids[0].tolist() == want[:-1]


def test_the_tokenizer(ours, theirs):
    text, rows = "<|image|>Crème  brûlée , 7 €<|eot_id|>", ["Hi", "Hello there"]
    ids = torch.tensor(theirs.tokenizer.encode(text))
    for each in ours, theirs:
        each.tokenizer.pad_token, each.tokenizer.padding_side = each.tokenizer.eos_token, "right"
    for call in [
        lambda p: (p.image_token, p.image_token_id),
        lambda p: [getattr(p.tokenizer, f"{role}_token{end}") for role in ("bos", "eos", "pad") for end in ("", "_id")],
        lambda p: (p.tokenizer.encode(text), p.tokenizer.encode(text, add_special_tokens=False)),
        lambda p: [dict(p.tokenizer(*given, padding=pad)) for given in ([text], [rows]) for pad in (False, True)],
        lambda p: p.tokenizer(rows, padding=True, return_tensors="pt").input_ids.tolist(),
        lambda p: p.tokenizer(text, max_length=4).input_ids,
        lambda p: (p.tokenizer.tokenize(text), p.tokenizer.convert_ids_to_tokens(ids.tolist())),
        lambda p: (p.tokenizer.convert_tokens_to_ids("<|image|>"), p.tokenizer.convert_tokens_to_ids(["a", "b"])),
        lambda p: (len(p.tokenizer), p.tokenizer.get_vocab()),
        lambda p: [p.decode(ids[:end], skip_special_tokens=skip) for end in (0, 5, 99) for skip in (False, True)],
        lambda p: (p.decode(ids[3]), p.decode(ids.numpy()), p.decode(ids[None]), p.decode(list(ids))),
        lambda p: p.batch_decode([ids, ids[2:]], skip_special_tokens=True, clean_up_tokenization_spaces=False),
    ]:
        assert call(ours) == call(theirs)


def test_a_tokenizer_without_a_bos(load, tmp_path):
    llama.make(tmp_path / "llama.gguf")
    processor, want = load(tmp_path / "llama.gguf").processor, llama.TOKENIZER.encode(llama.TEXT).ids
    assert processor.tokenizer.encode(llama.TEXT) == want
    for special in None, False, True:
        assert processor(llama.TEXT, add_special_tokens=special).input_ids.tolist() == [want]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p(["a", "bcd"], padding=False), "make no tensor"),
        (lambda p: p("a", padding="max_length"), "needs a max_length"),
        (lambda p: p("abcdef", padding=True, max_length=3), "needs truncation=True"),
        (lambda p: p.apply_chat_template(CHAT, processor_kwargs={"do_resize": False}), "'do_resize'.*load_model"),
        (lambda p: setattr(p.tokenizer, "eos_token_id", 1 << 20), "no token"),
        (lambda p: p("a", padding_side="up"), "padding_side must be"),
        (lambda p: p("a", do_resize=False), "unexpected keyword argument 'do_resize'"),
        (lambda p: p("abc<|image|>", WIDE, truncation=True, max_length=3), "cut off"),
        (lambda p: p(WIDE, "Hi"), r"0 <\|image\|> tokens, but 1"),
        (lambda p: p("a", WIDE, text="b"), "once each"),
        (lambda p: p(), "text must be"),
        (lambda p: p.decode([5, -100]), "got -100"),
        (lambda p: setattr(p.tokenizer, "pad_token", "[PAD]"), "no token"),
        (lambda p: p.apply_chat_template(CHAT, return_assistant_tokens_mask=True), "not supported"),
        (
            lambda p: p.apply_chat_template(
                [{"role": "user", "content": [{"type": "image"}, PARTS[1]]}], tokenize=True, return_dict=True
            ),
            "carries no image",
        ),
    ],
)
def test_bad_calls(ours, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ours)
