"""Each encoder as diffusers' pipelines call it, save it and load it."""

import diffusers
import pytest
import torch

from mllama_gguf import GGUFError, load_text_encoder
from support import llama

PROMPTS = ["a cat on the mat", "7"]
# The pipeline, the file, the suffix of the components' names, and how it encodes.
CALLS = [
    ("FluxPipeline", "t5", "_2", lambda pipe: pipe._get_t5_prompt_embeds(PROMPTS, dtype=torch.float32)),
    ("HiDreamImagePipeline", "t5", "_3", lambda pipe: pipe._get_t5_prompt_embeds(PROMPTS, 16, dtype=torch.float32)),
    ("StableDiffusion3Pipeline", "t5", "_3", lambda pipe: pipe._get_t5_prompt_embeds(PROMPTS, dtype=torch.float32)),
    ("WanPipeline", "umt5", "", lambda pipe: pipe._get_t5_prompt_embeds(PROMPTS, max_sequence_length=16)),
    ("QwenImagePipeline", "qwen2vl", "", lambda pipe: pipe._get_qwen_prompt_embeds(PROMPTS)[0]),
    ("ZImagePipeline", "qwen3", "", lambda pipe: torch.cat(pipe._encode_prompt(list(PROMPTS), max_sequence_length=64))),
    ("Flux2KleinPipeline", "qwen3", "", lambda pipe: pipe.encode_prompt(PROMPTS, text_encoder_out_layers=(1, 2))[0]),
    ("Lumina2Pipeline", "gemma2", "", lambda pipe: pipe._get_gemma_prompt_embeds(PROMPTS, max_sequence_length=16)[0]),
    ("SanaPipeline", "gemma2", "", lambda pipe: pipe._get_gemma_prompt_embeds(PROMPTS, "cpu", torch.float32)[0]),
]


def absent(kind, present):
    return dict.fromkeys(set(kind._get_signature_keys(kind)[0]) - set(present))


def pipeline(kind, suffix, encoder, tokenizer):
    parts = {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}
    return kind(**absent(kind, parts), **parts)


def saved_and_loaded(pipe, suffix, folder):
    pipe.save_pretrained(folder)
    loaded = type(pipe).from_pretrained(
        folder, trust_remote_code=True, **absent(type(pipe), [f"text_encoder{suffix}", f"tokenizer{suffix}"])
    )
    assert type(loaded.components[f"text_encoder{suffix}"]) is type(pipe.components[f"text_encoder{suffix}"])
    return loaded


@pytest.mark.parametrize(("name", "family", "suffix", "encode"), CALLS, ids=[call[0] for call in CALLS])
def test_the_embeddings_equal_the_dense_ones_and_survive_saving(made, tmp_path, name, family, suffix, encode):
    kind, (file, dense) = getattr(diffusers, name), made(family)
    encoder, tokenizer = load_text_encoder(file, device="cpu", kernels="torch")
    want = encode(pipeline(kind, suffix, dense.model if family == "gemma2" else dense, tokenizer))
    torch.testing.assert_close(encode(pipeline(kind, suffix, encoder, tokenizer)), want, rtol=1e-4, atol=1e-4)

    pipe = pipeline(kind, suffix, *load_text_encoder(file, device="cpu"))
    assert torch.equal(encode(saved_and_loaded(pipe, suffix, tmp_path)), encode(pipe))


def test_a_mistral_that_scales_its_attention_by_position_is_refused(tmp_path):
    llama.make(tmp_path / "a.gguf", keys={"llama.attention.temperature_scale": 0.1}, architecture="mistral3")
    with pytest.raises(GGUFError, match="scaled by position"):
        load_text_encoder(tmp_path / "a.gguf")


@pytest.mark.parametrize("architecture", ["llama", "mistral3"])
def test_flux_2_reads_a_mistral_through_its_chat_template(architecture, tmp_path):
    keys = llama.vocabulary_keys()
    template = "{{ bos_token }}{% for m in messages %}{{ m.content[0].text + eos_token }}{% endfor %}"
    tekken = {
        "tokenizer.ggml.pre": "tekken",
        "tokenizer.ggml.tokens": ["<pad>", *keys["tokenizer.ggml.tokens"][1:]],
        "tokenizer.chat_template": template,
        "llama.attention.key_length": 32,  # Mistral's heads do not add up to its width.
    }
    dense = llama.make(tmp_path / "mistral.gguf", keys=tekken, architecture=architecture, head_dim=32)
    encoder, tokenizer = load_text_encoder(tmp_path / "mistral.gguf", device="cpu")
    pipe = pipeline(diffusers.Flux2Pipeline, "", encoder, tokenizer)

    ids = [1, *llama.TOKENIZER.encode("You").ids, 2, *llama.TOKENIZER.encode("7").ids, 2]
    ids = torch.tensor([[0] * (12 - len(ids)) + ids])
    want = torch.cat(dense(ids, attention_mask=ids > 0, output_hidden_states=True).hidden_states[1:], -1)
    for each in (pipe, saved_and_loaded(pipe, "", tmp_path / "saved")):
        each.system_message = "You"
        got, _ = each.encode_prompt("7", max_sequence_length=12, text_encoder_out_layers=(1, 2))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        # Plain text is read as for any other `llama` file.
        assert each.tokenizer(["7", ""], padding=True).input_ids[1] == [1, 2]
        assert 2 not in each.tokenizer("<|im_end|>").input_ids
