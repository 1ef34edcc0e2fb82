"""Whole small HiDream and Flux pipelines, against the same ones with diffusers' layers and transformers' encoders."""

import runpy
import sys
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from mllama_gguf import load_text_encoder, load_transformer, make_compilable
from support import diffusion, llama, relative_error, transformer_files
from support.encoders import write_t5
from support.families import FAMILIES

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "they'd sold 1234 apples"
FLUX = "FluxTransformer2DModel"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, files):
    """The dense pipeline as diffusers saves it, with its Llama as `llama.gguf` and its T5 as `t5.gguf`."""
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    words = llama.TOKENIZER.get_vocab_size()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        vocab_size=words, projection_dim=32, max_position_embeddings=128, bos_token_id=1, eos_token_id=2, **sizes
    )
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
        text_encoder_3=write_t5(folder / "t5.gguf", 32),
        tokenizer_3=load_text_encoder(folder / "t5.gguf", device="cpu")[1],
        text_encoder_4=llama.make(folder / "llama.gguf"),
        transformer=diffusers.HiDreamImageTransformer2DModel(**diffusion.HIDREAM),
        **dict.fromkeys(["tokenizer", "tokenizer_2", "tokenizer_4"], tokenizer),
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def flux_folder(tmp_path_factory, folder):
    """The dense pipeline, with its transformer under the original names as `flux.gguf` and its T5 as `t5.gguf`."""
    out, transformer = tmp_path_factory.mktemp("flux"), transformer_files.dense(FLUX)
    hidream, config = diffusers.DiffusionPipeline.from_pretrained(folder), transformer.config
    transformer_files.write_model(out / "flux.gguf", FAMILIES[FLUX].original(transformer.state_dict()), comfy=True)
    torch.manual_seed(0)
    diffusers.FluxPipeline(
        scheduler=hidream.scheduler,
        vae=diffusers.AutoencoderKL.from_config(hidream.vae.config, latent_channels=config.in_channels // 4),
        text_encoder=transformers.CLIPTextModel(hidream.text_encoder.config),
        tokenizer=hidream.tokenizer,
        text_encoder_2=write_t5(out / "t5.gguf", config.joint_attention_dim),
        tokenizer_2=hidream.tokenizer_3,
        transformer=transformer,
    ).save_pretrained(out)
    return out


def draw(pipe, prompt=PROMPT, **options):
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **{"num_inference_steps": 2} | options).images


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def assert_same_picture(path, want):
    got, want = (np.asarray(image, dtype=int) for image in (Image.open(path), want))
    assert want.std() > 10
    assert np.abs(got - want).mean() < 0.5  # Of 255.


@pytest.mark.slow
def test_the_example_compiles_whole_and_draws_the_same(folder, files, stock, tmp_path, monkeypatch, dynamo):
    sources = "--pipeline", folder, "--transformer", files["hidream"], "--encoder", folder / "llama.gguf"
    run_example(
        "hidream.py", monkeypatch, PROMPT, tmp_path / "out.png", *sources, "--t5", folder / "t5.gguf", "--steps", 2
    )
    assert dynamo() == 1
    (want,) = draw(
        diffusers.HiDreamImagePipeline.from_pretrained(folder, transformer=stock("hidream")), guidance_scale=0
    )
    assert_same_picture(tmp_path / "out.png", want)


@pytest.mark.slow
def test_the_flux_example_draws_the_same(flux_folder, tmp_path, monkeypatch):
    sources = "--pipeline", flux_folder, "--transformer", flux_folder / "flux.gguf", "--t5", flux_folder / "t5.gguf"
    run_example("flux.py", monkeypatch, PROMPT, tmp_path / "out.png", *sources, "--steps", 2)
    (want,) = draw(diffusers.FluxPipeline.from_pretrained(flux_folder), guidance_scale=0)
    assert_same_picture(tmp_path / "out.png", want)


def test_a_packed_flux_saves_loads_and_takes_a_lora(flux_folder, tmp_path):
    def latents(pipe):
        return draw(pipe, height=8, width=8, max_sequence_length=32, output_type="latent")

    reference, exact = diffusers.FluxPipeline.from_pretrained(flux_folder), {"device": "cpu", "kernels": "torch"}
    encoder, tokenizer = load_text_encoder(flux_folder / "t5.gguf", **exact)
    transformer = load_transformer(flux_folder / "flux.gguf", config=flux_folder, **exact)
    pipe = diffusers.FluxPipeline.from_pretrained(
        flux_folder, transformer=transformer, text_encoder_2=encoder, tokenizer_2=tokenizer
    )
    plain = latents(reference)
    assert relative_error(latents(pipe), plain) < 1e-4

    pipe.save_pretrained(tmp_path / "saved")
    assert pipe.config.transformer == ("mllama_gguf", FLUX)  # Kept for good.
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert again.transformer.transformer_blocks[0].attn.to_q.weight.dtype == torch.uint8
    make_compilable(again.transformer, "torch")
    assert relative_error(latents(again), plain) < 0.01  # Its T5 rounds activations.

    reference.transformer.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    reference.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(reference.transformer))
    pipe.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    want = latents(reference)
    assert relative_error(latents(pipe), want) < 1e-4 < relative_error(plain, want) / 10


def test_a_guided_batch_that_is_not_square(folder, stock, logged):
    encoder, tokenizer = load_text_encoder(folder / "llama.gguf", device="cpu")
    reference = diffusers.HiDreamImagePipeline.from_pretrained(folder, transformer=stock("hidream"))
    pipe = diffusers.HiDreamImagePipeline.from_pretrained(
        folder,
        transformer=make_compilable(stock("hidream"), precision="full"),
        text_encoder_4=encoder,
        tokenizer_4=tokenizer,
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
    assert pipe.config.text_encoder_4 == (
        "mllama_gguf",
        "LlamaTextEncoder",
    )  # Kept for good.
    again = diffusers.HiDreamImagePipeline.from_pretrained(tmp_path, device_map="cpu", trust_remote_code=True)
    assert again.text_encoder_4.token_embd.weight.dtype == torch.uint8
    assert torch.equal(again._get_llama3_prompt_embeds(PROMPT), pipe._get_llama3_prompt_embeds(PROMPT))


def test_the_example_that_describes_and_draws(folder, tmp_path, monkeypatch, capsys):
    arguments = "demo", folder, EXAMPLES / "red-circle.png", tmp_path / "out.png", "--steps", 1
    run_example("describe_then_draw.py", monkeypatch, *arguments, "--question", "What is in this image?")
    assert capsys.readouterr().out == "A red circle.\n"
    (want,) = draw(diffusers.DiffusionPipeline.from_pretrained(folder), "A red circle.", num_inference_steps=1)
    assert np.array_equal(Image.open(tmp_path / "out.png"), want)
