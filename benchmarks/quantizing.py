"""The quality of each type on real weights, beside `llama-quantize`'s: squared error, perplexity and KL divergence.

    python benchmarks/quantizing.py PATH/TO/llama-quantize [--model ORG/REPO]

The default is SmolLM2-1.7B-Instruct, the one SmolLM2 whose rows the K-quants all divide. Both programs start from the
same BF16 file, and the fast kernels run both results. It exits with 1 if any tensor's error is above llama.cpp's.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf
import torch
from torch import Tensor

from agreement import PROSE, WINDOW, run
from mllama_gguf import MllamaPipeline, convert_checkpoint
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.mllama.convert.mixes import MIXES

WINDOWS = 4


@torch.no_grad()
def scores(model: Path) -> tuple[Tensor, Tensor]:
    """The log-probabilities over the second half of each window, and the tokens that came."""
    pipe = MllamaPipeline.from_single_file(model, device="cpu")
    windows = pipe.processor(text=PROSE)["input_ids"][0, : WINDOW * WINDOWS].view(WINDOWS, WINDOW)
    logits = [pipe.model(input_ids=ids[None]).logits[0, WINDOW // 2 : -1] for ids in windows]
    return torch.cat(logits).log_softmax(-1), windows[:, WINDOW // 2 + 1 :].flatten()


def quality(got: Tensor, tokens: Tensor, want: Tensor) -> str:
    perplexity, divergence = (-got.gather(1, tokens[:, None])).mean().exp(), (want.exp() * (want - got)).sum(-1).mean()
    return f"perplexity {perplexity:.3f}, KL {divergence:.5f}"


def squared_errors(dense: Path, *models: Path) -> dict[str, Tensor]:
    """By format, `[tensors, models]`, as the `gguf` package expands them."""
    errors, files = defaultdict(list), [load_checkpoint(model).tensors for model in models]
    for name, source in load_checkpoint(dense).tensors.items():
        if len(source.shape) > 1:
            (qtype,) = {file[name].qtype for file in files}  # The mixes must be the same too.
            want = source.packed().view(torch.bfloat16).float()
            values = (torch.from_numpy(gguf.dequantize(file[name].packed().numpy(), qtype)) for file in files)
            errors[qtype.name].append([(each - want).square_().sum() for each in values])
    return {qtype: torch.tensor(rows) for qtype, rows in errors.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("quantize", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    args, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as name:
        dense, ours, theirs = (Path(name, f"{stem}.gguf") for stem in ("dense", "ours", "theirs"))
        want, tokens = scores(convert_checkpoint(args.model, dense, type="BF16"))
        print(f"BF16: {dense.stat().st_size / 1e9:.2f} GB, {quality(want, tokens, want)}", flush=True)
        for mix in (mix for mix in MIXES if mix != "BF16"):
            convert_checkpoint(dense, ours, type=mix, overwrite=True)
            run(args.quantize, dense, theirs, mix, torch.get_num_threads())
            mine, peers = (quality(*scores(model), want) for model in (ours, theirs))
            print(f"{mix}: {ours.stat().st_size / 1e9:.2f} GB, {mine}. llama.cpp: {peers}", flush=True)
            for qtype, errors in squared_errors(dense, ours, theirs).items():
                total, worst = errors[:, 0].sum() / errors[:, 1].sum(), (errors[:, 0] / errors[:, 1]).max()
                print(f"  {len(errors)} in {qtype}: {total:.3f} of its squared error, at worst {worst:.3f}", flush=True)
                met &= bool((errors[:, 0] <= errors[:, 1]).all())
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
