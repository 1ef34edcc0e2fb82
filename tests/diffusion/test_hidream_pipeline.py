"""A whole small HiDream pipeline, against the same one with diffusers' layers and transformers' Llama."""

import runpy
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mllama_gguf import load_text_encoder, make_compilable
from support import diffusion, llama, relative_error

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "they'd sold 1234 apples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, files):
    """The dense pipeline as diffusers saves it, and its Llama as `llama.gguf`."""
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    words = llama.TOKENIZER.get_vocab_size()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        vocab_size=words, projection_dim=32, max_position_embeddings=128, bos_token_id=1, eos_token_id=2, **sizes
    )
    t5 = transformers.T5Config(vocab_size=words, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=llama.TOKENIZER, eos_token="<|im_end|>", pad_token="<|im_end|>", model_max_length=128
    )
    diffusers.HiDreamImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(
            block_out_channels=[4],
            norm_num_groups=1,
            shift_factor=0.1,
            scaling_factor=1.5,
            mid_block_add_attention=False,
        ),
        text_encoder=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_3=transformers.T5EncoderModel(t5),
        text_encoder_4=llama.make(folder / "llama.gguf"),
        transformer=diffusers.HiDreamImageTransformer2DModel(**diffusion.HIDREAM),
        **dict.fromkeys(["tokenizer", "tokenizer_2", "tokenizer_3", "tokenizer_4"], tokenizer),
    ).save_pretrained(folder)
    return folder


def draw(pipe, prompt=PROMPT, **options):
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **{"num_inference_steps": 2} | options).images


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_the_example_compiles_whole_and_draws_the_same(folder, files, stock, tmp_path, monkeypatch, dynamo):
    sources = "--pipeline", folder, "--transformer", files["hidream"], "--encoder", folder / "llama.gguf"
    run_example("hidream.py", monkeypatch, PROMPT, tmp_path / "out.png", *sources, "--steps", 2)
    assert dynamo() == 1
    (want,) = draw(
        diffusers.HiDreamImagePipeline.from_pretrained(folder, transformer=stock("hidream")), guidance_scale=0
    )
    got, want = (np.asarray(image, dtype=int) for image in (Image.open(tmp_path / "out.png"), want))
    assert want.std() > 10
    assert np.abs(got - want).mean() < 0.5  # Of 255.


def test_a_guided_batch_that_is_not_square(folder, stock, logged):
    encoder, tokenizer = load_text_encoder(folder / "llama.gguf", device="cpu")
    reference = diffusers.HiDreamImagePipeline.from_pretrained(folder, transformer=stock("hidream"))
    pipe = diffusers.HiDreamImagePipeline.from_pretrained(
        folder, transformer=make_compilable(stock("hidream")), text_encoder_4=encoder, tokenizer_4=tokenizer
    )
    assert not [message for message in logged if "text_encoder_4" in message or "tokenizer_4" in message]
    pipe = diffusers.HiDreamImagePipeline.from_pipe(pipe)
    reference.default_sample_size = pipe.default_sample_size = 8
    options = {"prompt": [PROMPT, "Crème"], "height": 4, "width": 16, "output_type": "latent"}
    assert relative_error(draw(pipe, **options), draw(reference, **options)) < diffusion.TOLERANCE


def test_diffusers_saves_and_loads_a_pipeline_with_our_encoder(folder, tmp_path):
    encoder, tokenizer = load_text_encoder(folder / "llama.gguf", device="cpu")
    pipe = diffusers.HiDreamImagePipeline.from_pretrained(folder, text_encoder_4=encoder, tokenizer_4=tokenizer)
    pipe.save_pretrained(tmp_path)
    assert pipe.config.text_encoder_4 == ("mllama_gguf.text_encoder.llama", "LlamaTextEncoder")  # Kept for good.
    again = diffusers.HiDreamImagePipeline.from_pretrained(tmp_path, device_map="cpu")
    assert again.text_encoder_4.token_embd.weight.dtype == torch.uint8
    assert torch.equal(again._get_llama3_prompt_embeds(PROMPT), pipe._get_llama3_prompt_embeds(PROMPT))


def test_the_example_that_describes_and_draws(folder, tmp_path, monkeypatch, capsys):
    arguments = "demo", folder, EXAMPLES / "red-circle.png", tmp_path / "out.png", "--steps", 1
    run_example("describe_then_draw.py", monkeypatch, *arguments, "--question", "What is in this image?")
    assert capsys.readouterr().out == "A red circle.\n"
    (want,) = draw(diffusers.DiffusionPipeline.from_pretrained(folder), "A red circle.", num_inference_steps=1)
    assert np.array_equal(Image.open(tmp_path / "out.png"), want)
