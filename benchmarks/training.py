"""The time and peak memory of LoRA training steps, with a one-tile image and 256 tokens.

    python benchmarks/training.py 11b.gguf [--layers decoder all-linear] [--device cuda] [--kernels torch]

Each choice of layers runs in a new process, with gradient checkpointing, rank 16 and AdamW. The second step starts with
the optimizer's state in memory. The peak is the resident memory, with the file's pages and the imports, or on a GPU
torch's.

--load-model trains transformers' own model in place of the pipeline's. It encodes four tiles for any image.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import peft
import torch
from PIL import Image

from harness import Rows, Stopwatch, at_most, in_new_process, main, peak_resident, repeat
from mllama_gguf import MllamaPipeline, load_model

LAYERS = {"decoder": r".*language_model.*_proj", "all-linear": "all-linear"}
TOKENS, RANK, GB_BEYOND_FILE = 256, 16, 4


def load(source: str, as_transformers: bool, **options: str) -> tuple:
    if as_transformers:
        return load_model(source, **options)
    pipe = MllamaPipeline.from_single_file(source, max_tiles=1, **options)
    return pipe.model, pipe.processor


def train(source: str, layers: str, device: str, kernels: str, steps: int, as_transformers: bool) -> tuple:
    """Each step's figures, the number of trained weights, and the peak in bytes."""
    torch.manual_seed(0)
    model, processor = load(source, as_transformers, device=device, kernels=kernels)
    config = peft.LoraConfig(r=RANK, target_modules=LAYERS[layers], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()
    model.activation_checkpointing_enable()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4)
    text = "<|image|>" + " ".join(map(str, range(TOKENS)))
    image = Image.effect_noise((560, 560), 64).convert("RGB")
    inputs = processor(image, text, truncation=True, max_length=TOKENS, return_tensors="pt").to(model.device)
    assert (inputs.input_ids.shape, inputs.aspect_ratio_mask.sum()) == ((1, TOKENS), 1)

    def step() -> dict:
        watch = Stopwatch()
        loss = model(**inputs, labels=inputs.input_ids).loss
        figures = {"Loss": loss.item(), "Forward, s": watch.elapsed()}
        loss.backward()
        figures["Gradient"] = torch.nn.utils.clip_grad_norm_(weights, 1.0, error_if_nonfinite=True).item()
        optimizer.step()
        optimizer.zero_grad()
        return figures | {"Step, s": watch.elapsed()}

    figures = repeat(layers, step, steps)
    peak = torch.cuda.max_memory_reserved(model.device) if model.device.type == "cuda" else peak_resident()
    return figures, sum(map(torch.numel, weights)), peak


def training(
    model: Path,
    *,
    layers: Sequence[Literal[*LAYERS]] = tuple(LAYERS),
    device: str = "cpu",
    kernels: Literal["auto", "torch"] = "auto",
    steps: int = 2,
    load_model: bool = False,
) -> Rows:
    for name in layers:
        figures, weights, peak = in_new_process(train, model, name, device, kernels, steps, load_model)
        beyond = at_most((peak - model.stat().st_size) / 1e9, GB_BEYOND_FILE)
        for number, step in enumerate(figures, start=1):
            row = {"Layers": name, "Million weights": weights / 1e6, "Step": number, **step}
            yield row | {"Peak beyond the file, GB": beyond if number == steps else None}


if __name__ == "__main__":
    raise SystemExit(main(training))
