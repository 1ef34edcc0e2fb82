"""`load_model` beside the pipeline, on an MLlama file: the memory to load it, and the rate of decoding.

    python benchmarks/as_transformers.py 11b.gguf

The peak is the resident memory of a new process that imports, loads and answers a question, with the file's pages. For
the rates, both sides read a prompt once, and then take turns to generate from it, greedily and with no draft. The image
has four tiles. `training.py --load-model` measures a LoRA step.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from harness import Rows, Stopwatch, alternate, at_least, at_most, evict_pages, in_new_process, main, peak_resident
from mllama_gguf import MllamaPipeline, load_model

GB_BEYOND_FILE, OF_THE_PIPELINES_RATE = 1.5, 0.8
QUESTION = "<|begin_of_text|>{}Describe it in a few sentences, and then say what is unusual about it."


def load(source: str) -> dict:
    watch = Stopwatch()
    model, processor = load_model(source, device="cpu")
    seconds = watch.elapsed()
    model.generate(**processor(text=QUESTION.format(""), return_tensors="pt"), max_new_tokens=4)
    return {"seconds": seconds, "peak": peak_resident()}


def rate(generate: Callable, tokens: int) -> float:
    """Tokens a second, by the median time from one token's scores to the next's."""
    times = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    generate(max_new_tokens=tokens + 1, do_sample=False, eos_token_id=None, logits_processor=[note])
    return 1 / statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def continuing(model: torch.nn.Module, inputs: dict) -> tuple[Callable, float]:
    """`generate` from a copy of the prompt's cache, and the seconds to the first token."""
    watch = Stopwatch()
    first = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    mask = {name: inputs[name] for name in inputs.keys() & {"cross_attention_mask"}}
    return lambda **more: model.generate(first.sequences, cache=copy.deepcopy(first.cache), **mask, **more), watch.lap()


def as_transformers(model: Path, *, tokens: int = 8, rounds: int = 9) -> Rows:
    evict_pages(model)  # A map gets huge pages only for what it reads from the disk itself.
    in_new_process(load, model)
    loaded = in_new_process(load, model)
    beyond = at_most((loaded["peak"] - model.stat().st_size) / 1e9, GB_BEYOND_FILE)
    yield {"load_model, s": loaded["seconds"], "Peak beyond the file, GB": beyond}

    pipe = MllamaPipeline.from_single_file(model, device="cpu", draft=False)
    theirs, processor = load_model(model, device="cpu")
    for name, image in ("Text", None), ("An image", Image.effect_noise((1120, 1120), 64).convert("RGB")):
        inputs = processor(images=image, text=QUESTION.format("<|image|>" * bool(image)), return_tensors="pt")
        watch = Stopwatch()
        pipe.model.generate(**inputs, max_new_tokens=1)
        pipelines_first = watch.elapsed()
        generate, first = continuing(theirs, inputs)
        sides = {"load_model": generate, "The pipeline": partial(pipe.model.generate, **inputs)}
        rates = alternate({side: partial(rate, call, tokens) for side, call in sides.items()}, rounds)
        yield {
            "Prompt": name,
            **{f"{side}, tokens/s": each for side, each in rates.items()},
            "Ratio": at_least(rates["load_model"] / rates["The pipeline"], OF_THE_PIPELINES_RATE),
            "load_model's first token, s": first,
            "The pipeline's": pipelines_first,
        }


if __name__ == "__main__":
    raise SystemExit(main(as_transformers))
