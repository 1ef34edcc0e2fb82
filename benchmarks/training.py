"""The time and peak memory of one LoRA training step, with a one-tile image and 256 tokens.

    python benchmarks/training.py MODEL.gguf [--targets decoder all-linear] [--device cuda] [--kernels torch]

Each runs in a new process, with gradient checkpointing, rank 16 and AdamW. The peak is the system's own record of the
resident memory, with the file's pages and the imports, or on a GPU torch's. It exits with 1 if a peak passes the file's
size by more than 4 GB. `--steps 2` also shows a step that starts with the optimizer's state in memory.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TARGETS = {"decoder": r".*language_model.*_proj", "all-linear": "all-linear"}
TOKENS, RANK, ALLOWANCE = 256, 16, 4e9


def train(args: argparse.Namespace, targets: str) -> int:
    """Returns the peak in bytes."""
    import peft
    import torch

    from mllama_gguf import MllamaPipeline

    torch.manual_seed(0)
    pipe = MllamaPipeline.from_single_file(args.model, device=args.device, kernels=args.kernels, max_tiles=1)
    config = peft.LoraConfig(r=RANK, target_modules=TARGETS[targets], task_type="CAUSAL_LM")
    model = peft.get_peft_model(pipe.model, config).train()
    model.gradient_checkpointing_enable()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4)
    text = "<|image|>" + " ".join(map(str, range(TOKENS)))
    inputs = pipe.processor(torch.rand(560, 560, 3), text, truncation=True, max_length=TOKENS).to(model.device)
    assert (inputs.input_ids.shape, inputs.aspect_ratio_mask.sum()) == ((1, TOKENS), 1)

    for _ in range(args.steps):
        start = time.perf_counter()
        loss = model(**inputs, labels=inputs.input_ids).loss
        value, forward = loss.item(), time.perf_counter() - start
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, error_if_nonfinite=True).item()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"{targets}: {sum(map(torch.numel, weights)) / 1e6:.0f} million weights, loss {value:.4f}, gradient "
            f"{norm:.3g}, {time.perf_counter() - start:.0f} s of which forward {forward:.0f} s",
            flush=True,
        )
    if model.device.type == "cuda":
        return torch.cuda.max_memory_reserved(model.device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernels", choices=["auto", "torch"], default="auto")
    parser.add_argument("--steps", type=int, default=1)
    args = parser.parse_args()

    size, excesses = args.model.stat().st_size, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for targets in args.targets:
            peak = pool.submit(train, args, targets).result()
            excesses.append(peak - size)
            print(f"{targets}: peak {peak / 1e9:.2f} GB, the file's size and {excesses[-1] / 1e9:.2f} GB", flush=True)
    return int(max(excesses) > ALLOWANCE)


if __name__ == "__main__":
    raise SystemExit(main())
