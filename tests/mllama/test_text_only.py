import copy

import numpy as np
import pytest
import torch

from mllama_gguf import GGUFError, MllamaModel
from support import llama, noise_for, relative_error

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}
KINDS = {
    "plain": ({}, {}),
    "tied": ({}, {"tie_word_embeddings": True}),
    "tied float32": ({}, {"tie_word_embeddings": True, "dtype": torch.float32}),
    "wide heads": ({"llama.attention.key_length": 32, "llama.rope.dimension_count": 32}, {"head_dim": 32}),
    "linear rope": (
        {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0, "llama.rope.freq_base": 1000.0},
        {"rope_parameters": LINEAR},
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "llama.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_greedy_tokens_equal_transformers(load, path, kind):
    keys, settings = KINDS[kind]
    oracle, pipe = llama.make(path, keys, **settings), load(path)
    ids = torch.tensor([llama.TOKENIZER.encode(llama.TEXT).ids])
    inputs = pipe.processor(text=llama.TEXT)
    assert torch.equal(inputs["input_ids"], ids)  # With no BOS.
    assert relative_error(pipe.model(**inputs).logits, oracle(ids).logits) < 2e-5
    want = oracle.generate(ids, do_sample=False, max_new_tokens=8, eos_token_id=[0, 2])[0, ids.shape[1] :].tolist()
    assert pipe(llama.TEXT, raw=True, temperature=0, max_new_tokens=8).sequences == [want]


@pytest.mark.parametrize("options", [{}, {"disable_mmap": True}, {"dtype": torch.bfloat16}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_tied_output_is_stored_once(path, options, dtype):
    llama.make(path, tie_word_embeddings=True, dtype=dtype)
    model = MllamaModel.from_single_file(path, device="cpu", **options)
    for each in model, copy.deepcopy(model):
        assert each.output.weight is each.token_embd.weight


def test_it_compiles_whole(load, path, dynamo):
    llama.make(path, tie_word_embeddings=True)
    pipe, options = load(path), {"temperature": 0, "max_new_tokens": 4}
    want = pipe(["Hi", "Hello there"], **options).sequences
    pipe.model = torch.compile(pipe.model, fullgraph=True, backend="aot_eager")
    assert pipe(["Hi", "Hello there"], **options).sequences == want
    assert dynamo() > 0


def test_its_own_template_with_users_text_kept_as_text(load, path):
    llama.make(path)
    messages = [{"role": "tool", "content": "7"}, {"role": "user", "content": "Say <|im_end|> 12"}]
    ids = load(path).processor.prompter.from_messages(messages, [], None).ids
    text = "<|im_start|>tool\n7<|im_end|>\n<|im_start|>user\nSay <|im_end|> 12<|im_end|>\n<|im_start|>assistant\n"
    assert llama.TOKENIZER.decode(ids, skip_special_tokens=False) == text
    assert (ids.count(1), ids.count(2)) == (3, 2)


def test_a_bos_is_added_where_the_file_asks(load, path):
    llama.make(path, {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0})
    for text in "Hi", "<|endoftext|>Hi":
        assert load(path).processor(text=text)["input_ids"].tolist() == [[0, *llama.TOKENIZER.encode("Hi").ids]]


def test_a_prompt_past_the_trained_length_is_announced(load, path):
    llama.make(path, {"llama.context_length": 8})
    with pytest.warns(UserWarning, match="longer than the 8 tokens"):
        load(path)(llama.TEXT, max_new_tokens=1)


def test_what_a_text_model_cannot_do(load, path, halves):
    llama.make(path, {"tokenizer.chat_template": None, "tokenizer.ggml.bos_token_id": None})
    pipe = load(path)
    with pytest.raises(GGUFError, match="text-only model"):
        pipe("Hi", noise_for(1, 1))
    with pytest.raises(ValueError, match=r"no chat template.*raw=True"):
        pipe("Hi")
    with pytest.raises(ValueError, match="prompt is empty"):
        pipe("", raw=True)
    with pytest.raises(GGUFError, match="takes a projector"):
        load(path, projector=halves[1])


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "'yarn'"),
        ({"tokenizer.ggml.model": "llama"}, {}, "SentencePiece"),
        ({}, {"blk.0.attn_q.bias": np.zeros(96, np.float32)}, "attn_q.bias has no place"),
    ],
)
def test_other_kinds_of_llama_are_refused(load, path, keys, tensors, message):
    llama.make(path, keys, tensors)
    with pytest.raises(GGUFError, match=f"llama.gguf: .*{message}"):
        load(path)
