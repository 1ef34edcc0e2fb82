"""What the 8-bit vision kernels cost in accuracy, on the trained weights of two real vision transformers.

    python benchmarks/vision_accuracy.py PHOTOGRAPH ... [--size PIXELS]

Each model's layers become this package's own, with F16 matrices. It prints the relative error of the last hidden state
against transformers in float32, beside that of transformers in bfloat16, and exits with 1 if ours is over twice that.
"""

import argparse
import copy
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType
from PIL import Image
from torch import Tensor, nn

from mllama_gguf.mllama.backends.int8 import allow_low_precision
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.quant import QuantLinear, library

# With the mean and deviation that each takes off its pixels.
MODELS = {
    "facebook/dinov2-small": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "google/vit-base-patch16-224": (0.5, 0.5),
}
MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"
LIMIT = 2


def our_layer(theirs: nn.Module, config: transformers.PretrainedConfig, tokens: int) -> VisionLayer:
    """DINOv2's scale for each channel of a branch is folded into that branch's last matrix."""
    linears, norms = ([m for m in theirs.modules() if isinstance(m, kind)] for kind in (nn.Linear, nn.LayerNorm))
    scales = {"attn_output": "layer_scale1", "ffn_down": "layer_scale2"} if hasattr(theirs, "layer_scale1") else {}
    sizes = config.hidden_size, linears[-1].in_features, 1, 0, [0], config.num_attention_heads, config.layer_norm_eps
    layer = VisionLayer(VisionConfig(*sizes, 1, 1, 1), gated=False)
    layer.tile_tokens, (layer.attn_norm, layer.ffn_norm) = tokens, norms
    for name, linear in zip(MATRICES, linears, strict=True):
        scale = getattr(theirs, scales[name]).lambda1 if name in scales else torch.ones(1)
        packed = (scale[:, None] * linear.weight).half().view(torch.uint8)
        setattr(layer, name, QuantLinear(packed, GGMLQuantizationType.F16, scale * linear.bias))
    allow_low_precision(layer)
    return layer


def errors(got: Tensor, want: Tensor) -> Tensor:
    return (got.float() - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)


@torch.no_grad()
def compare(name: str, photographs: list[Path], size: int) -> bool:
    model, (mean, deviation) = transformers.AutoModel.from_pretrained(name).eval(), MODELS[name]
    images = np.stack([Image.open(path).convert("RGB").resize((size, size)) for path in photographs])
    pixels = torch.from_numpy((images / 255 - mean) / deviation).float().permute(0, 3, 1, 2)
    want = model(pixels, interpolate_pos_encoding=True, output_hidden_states=True)
    in_bfloat16 = copy.deepcopy(model).bfloat16()(pixels.bfloat16(), interpolate_pos_encoding=True)
    theirs = errors(in_bfloat16.last_hidden_state, want.last_hidden_state)
    print(f"{name}\n  bfloat16  {theirs.mean():.4f}, at worst {theirs.max():.4f}")

    start = want.hidden_states[0]
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers, bias = [our_layer(block, model.config, start.shape[1]) for block in blocks], torch.zeros(start.shape[:2])
    ratios = []
    for instruction_set in library.runnable()[:-1]:  # The last is the portable one, which has no int8.
        with mock.patch.object(library, "instruction_set", return_value=instruction_set):
            x = start[:, None]
            for layer in layers:
                x = layer(x, bias, bias)
        ours = errors(model.layernorm(x[:, 0]), want.last_hidden_state)
        ratios.append(ours.mean() / theirs.mean())
        each = " ".join(f"{ratio:.1f}" for ratio in ours / theirs)
        print(f"  {instruction_set:8}  {ours.mean():.4f}, at worst {ours.max():.4f}: {ratios[-1]:.2f} times ({each})")
    return max(ratios) <= LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path, nargs="+")
    parser.add_argument("--size", type=int, default=224, help="560 gives DINOv2 as many tokens as one of our tiles")
    args = parser.parse_args()
    held = [compare(name, args.photographs, args.size) for name in MODELS]
    return int(not all(held))


if __name__ == "__main__":
    raise SystemExit(main())
