"""A pipeline's first steps, taken before anyone waits for an answer. They compile, and read the weights."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from PIL import Image
from torch import Tensor, nn

from mllama_gguf.internals import is_compiled
from mllama_gguf.mllama.client import Client
from mllama_gguf.mllama.vision import VisionTower
from mllama_gguf.packing.offload import execution_device
from mllama_gguf.quant import gpu
from mllama_gguf.terminal import phase

_PROMPT = 2  # Tokens.
_ANSWER = 3  # Enough that the rows of a batch, which are prefilled in turn, share a step.


def warm_up(client: Client, *, images: bool, batches: bool) -> None:
    """Say what is being done, and do it. Nothing else may use the pipeline meanwhile, and its caches end up empty.

    With compiled layers or on a GPU, this makes the variants for text, and if wanted, those for `images` and `batches`.
    """
    if client.max_length < _PROMPT + _ANSWER:
        return
    network = client.network
    compiled = any(map(is_compiled, network.blk))
    batches |= bool(client.draft)  # Drafted tokens are rows of a batch.
    device = execution_device(client.engine.model)
    stages, on_gpu = [("text", False, 1, 1)], gpu.is_gpu(device)
    if compiled or on_gpu:
        stages += [("a batch", False, 2, 1)] * batches
        if on_gpu and client.max_length > (tokens := gpu.most_tokens(network.dtype, device) + 2 * _PROMPT) + _ANSWER:
            stages += [("a long prompt", False, 1, tokens)]  # It expands the matrices.
        if images and network.v is not None:
            stages += [("an image", True, 1, 1)] + [("a batch with images", True, 2, 1)] * batches
        print("Compiling. This time is spent once, and later runs find most of it in a cache.", file=sys.stderr)
    else:
        print("Reading the weights. This time is spent once.", file=sys.stderr)

    with _one_layer_of_each_kind(network.tower) if compiled and network.v is not None else nullcontext():
        for number, (name, with_image, rows, tokens) in enumerate(stages, start=1):
            with phase(f"Warming up for {name} ({number} of {len(stages)})"):
                _answer(client, with_image, rows, tokens)
    client.engine.reset()


def _answer(client: Client, with_image: bool, rows: int, tokens: int) -> None:
    prompter, images = client.prompter, [Image.new("RGB", (1, 1))] * with_image
    first = prompter.tokenizer.image_id if with_image else 0
    assert first is not None
    prompts = [prompter.from_ids([first] * tokens, list(images))] * rows
    options = {"temperature": 0, "max_new_tokens": _ANSWER, "stop": None}
    requests = client.requests(prompts, options, ignore_eos=True)
    for request in requests:
        request.speculates = False  # So that each stage has its own number of rows.
    client.complete(requests)


class _Skipped(nn.Module):
    def forward(self, x: Tensor, *biases: Tensor) -> Tensor:
        return x


@contextmanager
def _one_layer_of_each_kind(tower: VisionTower) -> Iterator[None]:
    """Layers with the same types share their compiled code. On a CPU, an image takes many seconds through all."""
    places = [(layers, index, layer) for layers in (tower.blk, tower.global_blk) for index, layer in enumerate(layers)]
    seen = set()
    try:
        for layers, index, layer in places:
            kind = tuple(getattr(part, "qtype", None) for part in layer.children()), next(layer.parameters()).device
            if kind in seen:
                layers[index] = _Skipped()
            seen.add(kind)
        yield
    finally:
        for layers, index, layer in places:
            layers[index] = layer
