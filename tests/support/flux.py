"""A small Flux: its base in diffusers' layout, and its loose files."""

from unittest import mock

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from mllama_gguf import load_text_encoder
from support import llama, transformer_files, vaes
from support.encoders import write_t5
from support.families import FAMILIES

FLUX = "FluxTransformer2DModel"


def clip(kind=transformers.CLIPTextModel, layers=1, width=64):
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_attention_heads": width // 64, "projection_dim": width}
    tokens = {"vocab_size": llama.TOKENIZER.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 2}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=layers, **sizes, **tokens)).eval()


def clip_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=llama.TOKENIZER, eos_token="<|im_end|>", pad_token="<|im_end|>", model_max_length=77
    )


def make_flux(folder):
    """Writes `base/`, `flux.gguf`, `t5.gguf` and `ae.safetensors`, and returns the dense pipeline."""
    torch.manual_seed(0)
    with mock.patch.dict(FAMILIES[FLUX].config, pooled_projection_dim=64):
        transformer = transformer_files.dense(FLUX)
    twin = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=vaes.dense("flux", latent_channels=8, scaling_factor=0.7),
        text_encoder=clip(),
        tokenizer=clip_tokenizer(),
        text_encoder_2=write_t5(folder / "t5.gguf", 96),
        tokenizer_2=load_text_encoder(folder / "t5.gguf")[1],
        transformer=transformer,
    )
    twin.save_pretrained(folder / "base")
    transformer_files.write_model(folder / "flux.gguf", FAMILIES[FLUX].original(transformer.state_dict()), comfy=True)
    save_file(vaes.original(twin.vae), folder / "ae.safetensors")
    return twin
