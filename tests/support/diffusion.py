"""Small random diffusion transformers, written to GGUF in mixed types and loaded by diffusers itself."""

import itertools

import diffusers
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Q

from support import relative_error
from support.blocks import random_matrix
from support.files import write

TOLERANCE = 2e-3  # Against diffusers, which dequantizes in float16.
WIDTH, TEXT_WIDTH, TOKENS = 256, 96, 5
HIDREAM = {
    "patch_size": 2,
    "in_channels": 4,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 64,
    "num_attention_heads": 4,
    "caption_channels": [32, TEXT_WIDTH],
    "text_emb_dim": 64,
    "axes_dims_rope": [32, 16, 16],
    "max_resolution": [8, 8],
    "llama_layers": [0, 1],
}
FLUX = {
    "in_channels": 32,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 64,
    "num_attention_heads": 4,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 64,
    "axes_dims_rope": [16, 24, 24],
}
MODELS = {
    "hidream": (diffusers.HiDreamImageTransformer2DModel, HIDREAM),
    "flux": (diffusers.FluxTransformer2DModel, FLUX),
}
# With the places of their half-precision scales.
MIX = {Q.Q4_K: [0, 2], Q.Q6_K: [208], Q.Q8_0: [0], Q.Q5_K: [0, 2], Q.Q4_0: [0], Q.Q3_K: [108], Q.Q5_1: [0, 2]}


def _packed(qtype, rows, length, seed, gain):
    """Random blocks, whose matrix multiplies the size of its input by `gain`."""
    data, values = random_matrix(qtype, rows, length, seed)
    blocks = data.numpy().reshape(-1, GGML_QUANT_SIZES[qtype][1])
    for offset in MIX[qtype]:
        scales = blocks[:, offset : offset + 2].copy().view("float16")
        blocks[:, offset : offset + 2] = (scales * float(gain * length**-0.5 / values.std())).view("uint8")
    return data.numpy(), qtype


def bf16(tensor):
    return tensor.bfloat16().view(torch.uint8).numpy(), Q.BF16


def make(name, folder, tensors=None, types=MIX, gain=3**-0.5, **settings):
    """Write the file and its configuration. As in published files, the blocks are quantized and the rest is not.

    The default gain is that of torch's own initial weights.
    """
    kind, config = MODELS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, types, stored = kind(**config | settings), itertools.cycle(types), {}
    for seed, (key, weight) in enumerate(model.state_dict().items()):
        if weight.ndim == 1 or key.endswith("gate.weight"):
            stored[key] = weight.numpy()
        elif "blocks." in key:
            stored[key] = _packed(next(types), *weight.shape, seed, gain)
        else:
            stored[key] = bf16(weight) if key.startswith("x_embedder") else weight.half().numpy()
    model.save_config(folder)
    return write(folder / "model.gguf", {"general.architecture": name}, stored | (tensors or {}))


def load(name, file, dtype=torch.float32):
    config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    return MODELS[name][0].from_single_file(str(file), config=str(file.parent), quantization_config=config, dtype=dtype)


def inputs(name, batch=1, height=8, width=8, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    if name == "hidream":
        return {
            "hidden_states": normal(batch, 4, height, width),
            "timesteps": torch.arange(batch) * 300 + 100,
            "encoder_hidden_states_t5": normal(batch, TOKENS, 32),
            "encoder_hidden_states_llama3": normal(2, batch, TOKENS, TEXT_WIDTH),
            "pooled_embeds": normal(batch, 64),
        }
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(height / 2), torch.arange(width / 2))
    return {
        "hidden_states": normal(batch, len(places), 32),
        "encoder_hidden_states": normal(batch, TOKENS, 32),
        "pooled_projections": normal(batch, 64),
        "timestep": torch.arange(batch) * 0.3 + 0.1,
        "img_ids": places,
        "txt_ids": torch.zeros(TOKENS, 3),
    }


def error(model, reference, given, **options):
    return relative_error(model(**given, **options).sample, reference(**given, **options).sample)
