"""What the int8 kernels cost on trained weights, and how often the demo model is right.

python benchmarks/accuracy.py vision PHOTOGRAPH ...
python benchmarks/accuracy.py smolvlm MODEL-F16.gguf PHOTOGRAPH ...
python benchmarks/accuracy.py t5 TEXT_FILE
python benchmarks/accuracy.py demo
"""

import copy
import random
import statistics
import tempfile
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
from mllama_gguf import MllamaPipeline, load_model, load_text_encoder
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.packing.state_dict import state_dict
from mllama_gguf.quant import QuantLinear, library
from peers_smolvlm import CHAT, chat
from random_weights import write_gguf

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
def vision(photographs: Sequence[Path], *, size: int = 560, models: Sequence[str] = tuple(MODELS)) -> Rows:
    """The relative error of a vision transformer's last hidden state, against transformers in float32.

    Each model's layers become this package's own, with F16 matrices. Our mean error may be twice that of transformers
    in bfloat16. The size is that of MLlama's tiles.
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


@torch.no_grad()
def smolvlm(model: Path, photographs: Sequence[Path], *, tokens: int = 40) -> Rows:
    """SmolVLM through `load_model`, in int8 and in bfloat16, against precision="full" in float32.

    Each describes a photograph at one tile, and is given the latter's greedy answer so far. The KL divergence is a mean
    over an answer's tokens.
    """
    full, processor = load_model(model, device="cpu", precision="full")
    ways = {"int8": {}, "bfloat16": {"dtype": torch.bfloat16, "kernels": "torch"}}
    ways = {name: load_model(model, device="cpu", **options)[0] for name, options in ways.items()}
    features, divergences = ({name: [] for name in ways} for _ in range(2))
    for path in photographs:
        messages = chat({"type": "image", "path": str(path)})
        inputs = processor.apply_chat_template(messages, processor_kwargs={"do_image_splitting": False}, **CHAT)
        ids = full.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        forced = {**inputs, "input_ids": ids[:, :-1], "attention_mask": None}
        want = full(**forced, logits_to_keep=(count := ids.shape[1] - inputs.input_ids.shape[1]))
        for name, way in ways.items():
            got = way(**forced, logits_to_keep=count)
            ours, theirs = (each.logits[0].float().log_softmax(-1) for each in (got, want))
            divergences[name].append(float((theirs.exp() * (theirs - ours)).sum(-1).mean()))
            features[name].append(float(errors(got.image_hidden_states[0][None], want.image_hidden_states[0][None])))
    for name in ways:
        yield {
            "": name,
            "Error of the image's features": statistics.mean(features[name]),
            "KL divergence": statistics.mean(divergences[name]),
            "For the worst photograph": at_most(max(divergences[name]), 0.002 if name == "int8" else None),
        }


@torch.no_grad()
def t5(text: Path, *, name: str = "google/flan-t5-base", prompts: int = 4) -> Rows:
    """The relative error of Flan-T5's last hidden state from an F16 file, against transformers in float32.

    Each prompt is 512 tokens of the text.
    """
    dense = transformers.T5EncoderModel.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text.read_text("utf-8"), return_tensors="pt").input_ids
    ids, weights = ids[0, : prompts * 512].view(-1, 512), state_dict(dense)
    kinds = {
        key: GGMLQuantizationType.F16 if weight.ndim == 2 else GGMLQuantizationType.F32
        for key, weight in weights.items()
    }

    def values(_: object, key: str, *rest: object) -> np.ndarray:
        return (weights[key].half() if weights[key].ndim == 2 else weights[key]).detach().numpy()

    with tempfile.TemporaryDirectory() as folder:
        entries = [(key, tuple(weight.shape), kinds[key]) for key, weight in weights.items()]
        file = write_gguf(Path(folder, "t5.gguf"), {"general.architecture": "t5"}, entries, values)
        want, ours = dense(ids)[0], load_text_encoder(file, precision="int8")[0](ids)[0]
    in_bfloat16 = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.bfloat16)(ids)[0]
    yield {"Model": name, "int8": float(errors(ours, want).mean()), "bfloat16": float(errors(in_bfloat16, want).mean())}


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
    raise SystemExit(main(vision, smolvlm, t5, demo))
