"""Train the toy model that ships as `demo`, and convert it with Ollama.

    python examples/train_demo.py --ollama PATH/TO/ollama --out mllama_gguf/demo.gguf

It trains in transformers and uses nothing of mllama_gguf, so a right answer from the demo is outside
evidence that the package reads and runs the file correctly.
"""

import argparse
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import MllamaForConditionalGeneration

from toy import ollama
from toy.reference import clear_empty_tiles, corrected_model, image_processor, save_checkpoint, small_config
from toy.shapes import COLORS, SHAPES, draw, random_size
from toy.vocabulary import train_tokenizer

BATCH = 16
PATCH = 8
KINDS = [(color, shape) for color in COLORS for shape in SHAPES]
DESCRIBE = ["What is in this image?", "What's in this image?", "Describe this image.", "What do you see?"]
QUESTIONS = dict.fromkeys(DESCRIBE, "A {color} {shape}.") | {
    "What color is it?": "It is {color}.",
    "What shape is it?": "It is a {shape}.",
}
SYSTEM = ["Be brief.", "You are a helpful assistant.", "Answer in one short sentence."]
NO_IMAGE = "I see no image."

rng = random.Random(0)
tile = image_processor()


def images() -> tuple[dict[str, Tensor], list[int]]:
    """A batch of fresh images, and the index in KINDS of each."""
    labels = [rng.randrange(len(KINDS)) for _ in range(BATCH)]
    inputs = tile([[draw(rng, *KINDS[label], random_size(rng))] for label in labels], return_tensors="pt")
    return {key: inputs[key] for key in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}, labels


def exchange(kind: tuple[str, str] | None, *, attach: bool) -> list[tuple[str, str]]:
    question = DESCRIBE[0] if rng.random() < 0.3 else rng.choice(list(QUESTIONS))
    answer = QUESTIONS[question].format(color=kind[0], shape=kind[1]) if kind else NO_IMAGE
    return [("user", "<|image|>" * attach + question), ("assistant", answer)]


def conversation(tokenizer: Tokenizer, kind: tuple[str, str]) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens of a chat about an image of `kind`, their labels, and which of them see the image."""
    turns = [("system", rng.choice(SYSTEM))] if rng.random() < 0.2 else []
    earlier = rng.random()
    if earlier < 0.15:
        turns += exchange(None, attach=False)
    elif earlier < 0.4:
        turns += exchange(rng.choice(KINDS), attach=True)  # About some other image: context, not a target.
    first_target = len(turns) if 0.15 <= earlier < 0.4 else 0
    turns += exchange(kind, attach=True)
    if rng.random() < 0.3:
        turns += exchange(kind, attach=False)

    ids = tokenizer.encode("<|begin_of_text|>").ids
    labels = [-100]
    for index, (role, text) in enumerate(turns):
        header = tokenizer.encode(f"<|start_header_id|>{role}<|end_header_id|>\n\n").ids
        body = tokenizer.encode(f"{text}<|eot_id|>").ids
        ids += header + body
        labels += [-100] * len(header) + (body if role == "assistant" and index >= first_target else [-100] * len(body))
    image_at = max(i for i, token in enumerate(ids) if token == tokenizer.token_to_id("<|image|>"))
    return torch.tensor(ids), torch.tensor(labels), torch.arange(len(ids)) >= image_at


def optimize(
    model: MllamaForConditionalGeneration, optimizers: list[Optimizer], loss_of_batch: Callable[[], Tensor], steps: int
) -> None:
    schedules = [LambdaLR(optimizer, lambda step: min(step / 100, 1 - step / steps)) for optimizer in optimizers]
    total = 0.0
    for step in range(1, steps + 1):
        loss = loss_of_batch()
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        clear_empty_tiles(model)
        total += loss.item()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {total / 100:.4f}", flush=True)
            total = 0.0


def train_vision(model: MllamaForConditionalGeneration, steps: int) -> None:
    """Teach the tower alone through a throwaway classifier, which is far quicker than through the text."""
    tower = model.model.vision_model
    head = nn.Linear(192, len(KINDS))

    def loss() -> Tensor:
        inputs, labels = images()
        votes = head(F.layer_norm(tower(**inputs).last_hidden_state[:, 0, :, 1:], (192,)))
        # Every patch must name the shape. Those on its outline can do so first, and count extra.
        pixels = inputs["pixel_values"].flatten(0, 2)
        colored = (pixels.amax(1) - pixels.amin(1) > 1).float()
        share = F.avg_pool2d(colored, PATCH).view(votes.shape[:-1])
        outline = (share > 0) & (share < 1)
        real = inputs["aspect_ratio_mask"][:, 0, :, None].expand_as(outline).bool()
        truth = torch.tensor(labels)[:, None, None].expand_as(outline)
        return F.cross_entropy(votes[outline], truth[outline]) + F.cross_entropy(votes[real], truth[real])

    matrices = [module.weight for module in tower.modules() if isinstance(module, nn.Linear)]
    others = [p for p in (*tower.parameters(), *head.parameters()) if all(p is not matrix for matrix in matrices)]
    muon = Muon(matrices, 3e-3, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    optimize(model, [muon, AdamW(others, 2e-3, fused=True)], loss, steps)


def train_text(model: MllamaForConditionalGeneration, tokenizer: Tokenizer, steps: int) -> None:
    model.model.vision_model.requires_grad_(False)

    def loss() -> Tensor:
        inputs, kinds = images()
        ids, labels, sees = zip(*(conversation(tokenizer, KINDS[kind]) for kind in kinds), strict=True)
        pad = nn.utils.rnn.pad_sequence
        visible = pad(list(sees), batch_first=True)[:, :, None, None] * inputs["aspect_ratio_mask"][:, None]
        logits = model(pad(list(ids), batch_first=True), cross_attention_mask=visible, use_cache=False, **inputs).logits
        return F.cross_entropy(logits[:, :-1].mT, pad(list(labels), batch_first=True, padding_value=-100)[:, 1:])

    optimize(model, [AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, fused=True)], loss, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ollama", default="ollama", help="Ollama's program, version 0.20.7")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vision-steps", type=int, default=7000)
    parser.add_argument("--text-steps", type=int, default=1200)
    args = parser.parse_args()
    if not shutil.which(args.ollama):
        parser.error(f"cannot find the program {args.ollama}")

    answers = [answer.format(color=color, shape=shape) for answer in QUESTIONS.values() for color, shape in KINDS]
    tokenizer = train_tokenizer([*QUESTIONS, *answers, *SYSTEM, NO_IMAGE, "system", "user", "assistant", "\n\n"])
    config = small_config(tokenizer, width=256, layers=4, patch_size=PATCH)
    config["vision_config"]["attention_heads"] = 2  # Attention is most of the cost of training.
    torch.manual_seed(0)
    model = corrected_model(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.numel() == 1:
                parameter.fill_(0.5)  # A closed gate lets no gradient through.
            elif "vision_model" in name and name.endswith("_proj.weight"):
                parameter.normal_(std=0.08)
            elif "embedding" in name and "patch" not in name:
                parameter.normal_(std=0.1)
        filters = model.model.vision_model.patch_embedding.weight
        edges = F.interpolate(torch.randn(48, 1, 3, 3), size=PATCH, mode="bilinear") * 0.1
        filters[:48] = edges - edges.mean((2, 3), keepdim=True)  # Blind to flat colour, which would drown edges.
    clear_empty_tiles(model)

    train_vision(model, args.vision_steps)
    train_text(model, tokenizer, args.text_steps)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(model, config, tokenizer, Path(folder))
        ollama.convert(args.ollama, Path(folder), args.out, "q4_K_M")


if __name__ == "__main__":
    main()
