"""What rounding activations costs, for the native kernels and for llama.cpp, on SmolLM2-135M-Instruct.

    python benchmarks/rounding.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN

It prints each one's mean KL divergence from `kernels="torch"` on the same file, and exits with 1 if ours is larger.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from agreement import WINDOW, make_models, parse_arguments, run, write_prose
from mllama_gguf import MllamaPipeline

WINDOWS = 8
FLOOR = 16  # llama.cpp saves no logit that is further under the highest, so all three are clamped alike.


def their_logits(programs: Path, model: Path, text_file: Path) -> tuple[Tensor, np.ndarray]:
    """The tokens of each window, and the records that `llama-perplexity` saves for its second half."""
    saved = model.with_name("logits")
    flags = "-c", WINDOW, "--chunks", WINDOWS, "--no-escape", "-t", torch.get_num_threads(), "--save-all-logits", saved
    run(programs / "llama-perplexity", "-m", model, "-f", text_file, *flags)
    with saved.open("rb") as file:
        _, vocabulary, _ = np.fromfile(file, np.int32, 3, offset=len(b"_logits_"))
        tokens = np.fromfile(file, np.int32, WINDOWS * WINDOW).reshape(WINDOWS, WINDOW)
        record = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary)], align=True)
        return torch.from_numpy(tokens).long(), np.fromfile(file, record).reshape(WINDOWS, -1)


def log_probabilities(logits: Tensor) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).clamp(min=-FLOOR).double().log_softmax(-1)


@torch.no_grad()
def compare(model: Path, programs: Path, text_file: Path) -> bool:
    exact, fast = (MllamaPipeline.from_single_file(model, device="cpu", kernels=k).model for k in ("torch", "auto"))
    divergences = []
    for ids, records in zip(*their_logits(programs, model, text_file), strict=True):
        want, ours = (log_probabilities(m(input_ids=ids[None]).logits[0, WINDOW // 2 : -1]) for m in (exact, fast))
        theirs = log_probabilities(torch.from_numpy(records["steps"] * records["scale"][:, None]))
        divergences.append([(want.exp() * (want - got)).sum(-1).mean() for got in (ours, theirs)])
    ours, theirs = torch.tensor(divergences).mean(0).tolist()
    print(f"{model.stem}: {ours:.2e} nats. llama.cpp: {theirs:.2e}. Ratio {ours / theirs:.2f}.", flush=True)
    return ours <= theirs


def main() -> int:
    args = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as name:
        text_file = write_prose(Path(name))
        held = [
            compare(model, args.programs, text_file) for model in make_models(args.source, args.programs, Path(name))
        ]
    return int(not all(held))


if __name__ == "__main__":
    raise SystemExit(main())
