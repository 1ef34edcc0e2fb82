"""What the 8-bit vision kernels cost on trained weights, and how often the demo model is right.

python benchmarks/accuracy.py vision PHOTOGRAPH ...
python benchmarks/accuracy.py demo
"""

import copy
import random
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType
from PIL import Image
from torch import Tensor, nn

from harness import ROOT, Rows, at_most, import_from, main
from mllama_gguf import MllamaPipeline
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.quant import QuantLinear, library

# With the mean and deviation that each takes off its pixels.
MODELS = {
    "facebook/dinov2-small": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "google/vit-base-patch16-224": (0.5, 0.5),
}
MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"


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
    planner.allow(layer, "auto", with_int8=True)
    return layer


def errors(got: Tensor, want: Tensor) -> Tensor:
    return (got.float() - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)


@torch.no_grad()
def vision(photographs: Sequence[Path], *, size: int = 224, models: Sequence[str] = tuple(MODELS)) -> Rows:
    """The relative error of a vision transformer's last hidden state, against transformers in float32.

    Each model's layers become this package's own, with F16 matrices. Our mean error may be twice that of transformers
    in bfloat16. `--size 560` gives DINOv2 as many tokens as one of our tiles.
    """
    images = np.stack([Image.open(path).convert("RGB").resize((size, size)) for path in photographs])
    for name in models:
        model, (mean, deviation) = transformers.AutoModel.from_pretrained(name).eval(), MODELS[name]
        pixels = torch.from_numpy((images / 255 - mean) / deviation).float().permute(0, 3, 1, 2)
        want = model(pixels, interpolate_pos_encoding=True, output_hidden_states=True)
        in_bfloat16 = copy.deepcopy(model).bfloat16()(pixels.bfloat16(), interpolate_pos_encoding=True)
        theirs = errors(in_bfloat16.last_hidden_state, want.last_hidden_state)

        start = want.hidden_states[0]
        blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        layers = [our_layer(block, model.config, start.shape[1]) for block in blocks]
        for instruction_set in library.runnable()[:-1]:  # The last is the portable one, which has no int8.
            with mock.patch.object(library, "instruction_set", return_value=instruction_set):
                x, bias = start[:, None], torch.zeros(start.shape[:2])
                for layer in layers:
                    x = layer(x, bias, bias)
            ours = errors(model.layernorm(x[:, 0]), want.last_hidden_state)
            yield {
                "Model": name,
                "Kernels": instruction_set,
                "Mean error": float(ours.mean()),
                "In bfloat16": float(theirs.mean()),
                "Ratio": at_most(float(ours.mean() / theirs.mean()), 2),
                "For the worst photograph": float((ours / theirs).max()),
            }


def demo(*, batches: int = 100) -> Rows:
    """The demo model's right answers on images that it was not trained on."""
    shapes, rng = import_from(ROOT / "examples", "toy.shapes"), random.Random(1)  # Training uses the seed 0.
    pipe, right = MllamaPipeline.from_single_file("demo"), 0
    pipe.set_progress_bar_config(disable=True)
    kinds = [(color, shape) for color in shapes.COLORS for shape in shapes.SHAPES]
    for _ in range(batches):
        images = [shapes.draw(rng, *kind, shapes.random_size(rng, longest=4000)) for kind in kinds]
        texts = pipe(["What is in this image?"] * len(kinds), images, temperature=0).texts
        right += sum(text == f"A {color} {shape}." for text, (color, shape) in zip(texts, kinds, strict=True))
    yield {"Images": batches * len(kinds), "Right": right}


if __name__ == "__main__":
    raise SystemExit(main(vision, demo))
