"""Keeps compiled variants few, and quick to compile.

Left alone, dynamo compiles for the first size that it sees and again when that changes. Marking sizes before a
compiled call leaves six variants of the decoder: prefill, decode and batched decode, each with and without images. An
unbacked batch size would merge the two decodes, but attention's choice of kernel fails on one in torch 2.11. Where the
CPU kernels fuse every layer, the graph has no attention of torch's, and one variant does it all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.internals import use_lite_mode

# Dynamo counts the variants of a function over all models in the process, and over all layers of one class
# whose weights differ in type. Its default of 8 is too few for two models, or for one mixed-type file.
RECOMPILE_LIMIT = 64


@contextmanager
def room_for_variants() -> Iterator[None]:
    """Raise dynamo's recompile limit for the calls made inside."""
    if torch.compiler.is_compiling():
        yield
        return
    # Not `config.patch`, which leaves a context variable behind each time: about a kilobyte for every token.
    before = torch._dynamo.config.recompile_limit
    torch._dynamo.config.recompile_limit = max(before, RECOMPILE_LIMIT)
    try:
        yield
    finally:
        torch._dynamo.config.recompile_limit = before


def mark_dynamic(tensor: Tensor, *dims: int) -> Tensor:
    """Mark sizes that change from call to call. A size of 1 still gets a variant of its own."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dims)
    return tensor


def generate_no_code() -> None:
    """While dynamo traces a graph whose work is all in the CPU kernels: its few other operators stay torch's own.

    Fusing those gains nothing, and a first C++ kernel costs Inductor some 20 seconds. The graph also has eager's bits.
    """
    if torch.compiler.is_dynamo_compiling():
        _while_tracing_use_lite_mode()


@torch.compiler.assume_constant_result
def _while_tracing_use_lite_mode() -> bool:
    use_lite_mode()
    return True


def without_cuda_graphs(options: dict[str, Any]) -> dict[str, Any]:
    """The same keywords of `torch.compile`, with CUDA graphs turned off."""
    modes = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
    if options.get("mode") in modes:
        return options | {"mode": modes[options["mode"]]}
    if (options.get("options") or {}).get("triton.cudagraphs"):
        return options | {"options": options["options"] | {"triton.cudagraphs": False}}
    return options
