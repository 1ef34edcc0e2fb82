"""`load_text_encoder` against transformers' Llama and its tokenizer."""

import copy
import subprocess
import sys

import pytest
import torch
from gguf import GGMLQuantizationType as Q
from gguf import dequantize, quantize

from mllama_gguf import GGUFError, load_text_encoder
from support import llama, relative_error, tiny
from support.files import arrays, rewrite

PROMPTS = [llama.TEXT, "they'd sold", "7"]
ASKED = {"output_hidden_states": True, "output_attentions": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    file = tmp_path_factory.mktemp("llama") / "llama.gguf"
    return file, llama.make(file, keys={"llama.context_length": 2048})


def states(model, given):
    return torch.stack(model(given.input_ids, attention_mask=given.attention_mask, **ASKED).hidden_states)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_every_state_equals_transformers_at_padding_too(made, kernels, side):
    encoder, tokenizer = load_text_encoder(made[0], device="cpu", kernels=kernels)
    given = tokenizer(PROMPTS, padding="max_length", max_length=128, padding_side=side, return_tensors="pt")
    torch.testing.assert_close(states(encoder, given), states(made[1], given), rtol=1e-4, atol=1e-4)


def test_the_other_forms_of_call(made):
    encoder, ids = load_text_encoder(made[0], device="cpu")[0], torch.tensor([[5, 6, 7]])
    want = made[1].model(ids).last_hidden_state
    assert encoder(ids).hidden_states is None
    for got in (
        encoder(input_ids=ids).last_hidden_state,
        encoder(ids, return_dict=False)[0],
        copy.deepcopy(encoder)(ids)[0],
    ):
        assert relative_error(got, want) < 1e-5
    with pytest.raises(ValueError, match=r"\[batch, tokens\]"):
        encoder(ids[0])
    with pytest.raises(TypeError, match="MllamaPipeline"):
        encoder.generate(ids)


def test_a_quantized_encoder_stays_at_the_size_of_its_file_and_compiles(made, tmp_path, dynamo):
    matrices = {
        name: quantize(data.astype("float32"), Q.Q8_0) for name, data in arrays(made[0]).items() if data.ndim == 2
    }
    file = rewrite(made[0], tmp_path / "q8.gguf", tensors={name: (data, Q.Q8_0) for name, data in matrices.items()})
    dense = rewrite(made[0], tmp_path / "f32.gguf", tensors={n: dequantize(d, Q.Q8_0) for n, d in matrices.items()})
    (encoder, tokenizer), (exact, _) = (load_text_encoder(each, device="cpu") for each in (file, dense))
    given = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    want = states(exact, given)
    assert relative_error(states(torch.compile(encoder, fullgraph=True, backend="aot_eager"), given), want) < 0.03

    assert encoder.to(torch.bfloat16).dtype == states(encoder, given).dtype == torch.bfloat16
    assert encoder.get_memory_footprint() < file.stat().st_size - matrices["output.weight"].nbytes


def test_the_tokenizer(made):
    _, tokenizer = load_text_encoder(made[0], device="cpu")
    assert tokenizer(PROMPTS).input_ids == [llama.TOKENIZER.encode(prompt).ids for prompt in PROMPTS]
    assert tokenizer.batch_decode(tokenizer(PROMPTS).input_ids) == PROMPTS
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.model_max_length) == (2, 2, 2048)
    assert min(tokenizer("<|im_end|>").input_ids) >= len(llama.SPECIAL)


def test_the_tokenizer_adds_a_bos_where_the_model_expects_one(made, tmp_path):
    _, tokenizer = load_text_encoder(rewrite(made[0], tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True}))
    assert tokenizer(llama.TEXT, max_length=3, truncation=True).input_ids == [
        1,
        *llama.TOKENIZER.encode(llama.TEXT).ids[:2],
    ]
    assert tokenizer("").input_ids == [1]


def test_a_saved_encoder_is_a_source_only_for_an_encoder(made, load, tmp_path):
    encoder, tokenizer = load_text_encoder(made[0], device="cpu")
    encoder.save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.gguf")
    other, other_tokenizer = load_text_encoder(file, device="cpu")
    given = [each(PROMPTS, padding=True, return_tensors="pt") for each in (tokenizer, other_tokenizer)]
    assert torch.equal(states(encoder, given[0]), states(other, given[1]))
    with pytest.raises(GGUFError, match="saved text encoder"):
        load(file)


def test_bad_arguments(made):
    with pytest.raises(GGUFError, match="'mllama', and a text encoder needs 'llama'"):
        load_text_encoder(tiny.F16)
    with pytest.raises(TypeError, match="max_length"):
        load_text_encoder(made[0], max_length=5)


def test_only_the_encoder_needs_transformers():
    script = (
        "import sys; sys.modules['transformers'] = sys.modules['peft'] = None\n"
        "from mllama_gguf import *\n"
        "print(MllamaPipeline.from_single_file('demo')('Hi', max_new_tokens=1).stats.new_tokens, flush=True)\n"
        "load_text_encoder('demo')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "1\n"
    assert "needs transformers: pip install 'mllama-gguf[diffusion]'" in run.stderr
