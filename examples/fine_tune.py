"""Fine-tune a GGUF model with LoRA, on a folder in which each image has its caption in NAME.txt. It needs `peft`.

    python examples/fine_tune.py demo examples/captioned adapter
    mllama-gguf generate demo --lora adapter --image examples/red-circle.png --prompt "What is in this image?"

The demo then says "I see a red circle." For the 11B, start from --learning-rate 1e-4 --batch-size 1 --epochs 2.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.utils.data import DataLoader

from mllama_gguf import MllamaPipeline


def read_examples(folder: Path) -> list[tuple[Path, str]]:
    images = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in Image.registered_extensions()]
    pairs = [(image, image.with_suffix(".txt")) for image in images]
    return [(image, text.read_text(encoding="utf-8-sig").strip()) for image, text in pairs if text.is_file()]


def collate(processor: Any, prompt: str, examples: list[tuple[Path, str]]) -> Any:
    """The model's inputs, with labels for the captions alone."""
    questions = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
        for image, _ in examples
    ]
    chats = [
        [*each, {"role": "assistant", "content": text}] for each, (_, text) in zip(questions, examples, strict=True)
    ]
    batch = processor.apply_chat_template(chats, tokenize=True, return_dict=True, padding_side="right")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    asked = processor.apply_chat_template(questions[0], tokenize=True, add_generation_prompt=True)
    batch.labels[:, : asked.shape[1]] = -100
    return batch


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a GGUF file, 'demo', or any other source")
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="the adapter's folder")
    parser.add_argument("--prompt", default="What is in this image?")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    args = parser.parse_args(argv)
    if not (examples := read_examples(args.folder)):
        parser.error(f"{args.folder} has no image with a caption in NAME.txt beside it")

    torch.manual_seed(0)
    pipe = MllamaPipeline.from_single_file(args.source, device="cuda" if torch.cuda.is_available() else "cpu")
    decoder = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"  # "all-linear" would train the vision tower too.
    model = get_peft_model(pipe.model, LoraConfig(r=8, lora_alpha=16, target_modules=decoder, task_type="CAUSAL_LM"))
    model.gradient_checkpointing_enable()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.learning_rate)
    batches = DataLoader(
        examples, args.batch_size, shuffle=True, collate_fn=partial(collate, pipe.processor, args.prompt)
    )

    model.train()
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for batch in batches:
            loss = model(**batch.to(model.device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(batches):.4f}", flush=True)

    model.eval()
    pipe.save_lora_weights(args.out)
    print(f"{examples[0][0]}: {pipe(args.prompt, examples[0][0], temperature=0).texts[0]}")


if __name__ == "__main__":
    main()
