"""A diffusion pipeline's packed models at full width, with random weights.

    python benchmarks/diffusion.py block [--dtype bfloat16] [--plain]
    python benchmarks/diffusion.py transformer flux.gguf
    python benchmarks/diffusion.py text-encoder t5-xxl.gguf

The last two write their file unless it is there.
"""

import ctypes
import string
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig, HiDreamImageTransformer2DModel
from gguf import GGMLQuantizationType as Q
from gguf import TokenType

from harness import (
    ROOT,
    Rows,
    Stopwatch,
    Worker,
    alternate,
    at_least,
    at_most,
    cache_pages,
    import_from,
    in_new_process,
    main,
    memory,
    peak_resident,
    reset_peak_resident,
    seconds,
)
from mllama_gguf import load_text_encoder, load_transformer, make_compilable
from random_weights import Entry, random_packed, write_gguf

DType = Literal["float32", "bfloat16"]

M_MMAP_THRESHOLD = -3
FLUX = {"guidance_embeds": True}  # FLUX.1-dev.
HIDREAM = {  # HiDream-I1's, with one block of its 48.
    "patch_size": 2,
    "in_channels": 16,
    "num_layers": 0,
    "num_single_layers": 1,
    "attention_head_dim": 128,
    "num_attention_heads": 20,
    "caption_channels": [32, 32],
    "axes_dims_rope": [64, 32, 32],
    "llama_layers": [0],
}


def stock(model_class: type, file: str, config: str, dtype: torch.dtype) -> torch.nn.Module:
    settings = GGUFQuantizationConfig(compute_dtype=dtype)
    return model_class.from_single_file(file, config=config, quantization_config=settings, dtype=dtype)


def write_block(folder: Path) -> None:
    def qtype(name: str, weight: torch.Tensor) -> Q:
        if weight.ndim == 1 or "blocks" not in name or name.endswith("gate.weight"):
            return Q.F32
        return Q.Q6_K if name.endswith(("w2.weight", "to_v.weight")) else Q.Q4_K

    def values(rng: np.random.Generator, name: str, shape: tuple[int, ...], qtype: Q) -> np.ndarray:
        return np.full(shape, "norm" in name, np.float32) if len(shape) == 1 else random_packed(rng, *shape, qtype)

    with torch.device("meta"):
        model = HiDreamImageTransformer2DModel(**HIDREAM)
    model.save_config(folder)
    entries = [(name, tuple(weight.shape), qtype(name, weight)) for name, weight in model.state_dict().items()]
    write_gguf(folder / "block.gguf", {"general.architecture": "hidream"}, entries, values)


@cache
def loaded_block(folder: str, kernels: str, mode: str, dtype_name: str, tokens: int) -> tuple[Callable, int]:
    """A call of the block, and the bytes of its weights."""
    # glibc otherwise keeps some freed tensors of up to 32 MB, which moves any way's peak by a tenth from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    dtype = getattr(torch, dtype_name)
    model = stock(HiDreamImageTransformer2DModel, f"{folder}/block.gguf", folder, dtype)
    layer = (model if kernels == "stock" else make_compilable(model, kernels)).single_stream_blocks[0]
    weights = sum(weight.nbytes for weight in layer.parameters())
    if mode == "compiled":
        layer = torch.compile(layer, fullgraph=kernels != "stock")  # The stock block raises under fullgraph.
    torch.manual_seed(0)
    given = {
        "hidden_states": torch.randn(1, tokens, model.inner_dim).to(dtype),
        "temb": torch.randn(1, model.inner_dim).to(dtype),
        "image_rotary_emb": model.pe_embedder(torch.randint(64, (1, tokens, 3)).float()),
    }
    torch.save(layer(**given).float(), Path(folder, f"{kernels}-{mode}.pt"))
    return partial(layer, **given), weights


@torch.no_grad()
def call_block(*way: object) -> dict:
    call, weights = loaded_block(*way)
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak_resident()
    before = memory().resident
    return {"seconds": seconds(call), "MB": (weights + peak_resident() - before) / 1e6}


def block(*, dtype: DType = "float32", tokens: int = 4480, plain: bool = False, rounds: int = 5) -> Rows:
    """The time and memory of a HiDream block in Q4_K and Q6_K, in stock diffusers and after `make_compilable`.

    An image of 1024 x 1024 with its prompt is 4480 tokens. Each way has a process of its own. Memory is the weights
    plus a call's peak, and the difference is from the stock eager block's output. --plain adds kernels="torch".
    """
    ways = [(kernels, mode) for mode in ("eager", "compiled") for kernels in ("stock", "auto", *["torch"] * plain)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_block(Path(folder))
        sides = {way: partial(stack.enter_context(Worker()), call_block, folder, *way, dtype, tokens) for way in ways}
        alternate(sides, 1)
        runs = alternate(sides, rounds)
        want = torch.load(Path(folder, "stock-eager.pt"))
        for (kernels, mode), own in runs.items():
            (time, size), (stock_time, stock_size) = (
                [float(side.field(name)) for name in ("seconds", "MB")] for side in (own, runs["stock", mode])
            )
            bound = 1 if kernels == "auto" else None
            yield {
                "Way": f"{kernels}, {mode}",
                "Seconds": time,
                "Speed": at_least(stock_time / time, bound),
                "MB": size,
                "Size": at_most(size / stock_size, bound),
                "Difference": float(torch.load(Path(folder, f"{kernels}-{mode}.pt")).dist(want) / want.norm()),
            }


def flux_tensors(model: FluxTransformer2DModel) -> Iterator[Entry]:
    """Under the original checkpoint's names."""
    import_from(ROOT / "examples", "toy")  # The tests' helpers use it.
    family = import_from(ROOT / "tests", "support.families").FAMILIES[type(model).__name__]
    for name, tensor in family.original(model.state_dict()).items():
        yield name, tuple(tensor.shape), Q.F32 if tensor.ndim == 1 else Q.Q4_K if "_blocks" in name else Q.F16


def load_flux(file: str, config: str, ours: bool) -> dict:
    before, watch = memory().private, Stopwatch()
    if ours:
        model = load_transformer(file, device="cpu", dtype=torch.bfloat16)
    else:
        model = stock(FluxTransformer2DModel, file, config, torch.bfloat16)
    figures = {"Seconds": watch.elapsed(), "Private GB": (memory().private - before) / 1e9}
    return figures | {"Blocks": len(model.transformer_blocks) + len(model.single_transformer_blocks)}


def transformer(file: Path, *, rounds: int = 3) -> Rows:
    """Loading 6.8 GB of FLUX.1-dev's shapes with `load_transformer`, and with diffusers.

    Each run is a new process, with the file in the page cache and the imports done. Memory is what loading leaves.
    """
    with torch.device("meta"):
        model = FluxTransformer2DModel(**FLUX)
    if not file.exists():
        write_gguf(file, {"general.architecture": "flux"}, list(flux_tensors(model)))
    cache_pages(file)
    with tempfile.TemporaryDirectory() as config:
        model.save_config(config)
        load = partial(in_new_process, load_flux, file, config)
        runs = alternate({"load_transformer": partial(load, True), "diffusers": partial(load, False)}, rounds)
    for name, own in runs.items():
        ours, figures = name != "diffusers", {heading: own.field(heading) for heading in own[0]}
        speed = at_least(runs["diffusers"].field("Seconds") / figures["Seconds"], 5 if ours else None)
        yield {"": name, **figures, "Private GB": at_most(figures["Private GB"], 0.5 if ours else None), "Speed": speed}


def write_t5(file: Path, blocks: int) -> None:
    width, ffn, heads, buckets, pieces, vocabulary = 4096, 10240, 64, 32, 32000, 32128
    entries = [("token_embd", (vocabulary, width), Q.Q8_0), ("enc.blk.0.attn_rel_b", (buckets, heads), Q.F32)]
    entries.append(("enc.output_norm", (width,), Q.F32))
    for index in range(blocks):
        entries += [(f"enc.blk.{index}.{part}_norm", (width,), Q.F32) for part in ("attn", "ffn")]
        entries += [(f"enc.blk.{index}.attn_{part}", (width, width), Q.Q4_K) for part in "qkvo"]
        entries += [(f"enc.blk.{index}.ffn_{part}", (ffn, width), Q.Q4_K) for part in ("gate", "up")]
        entries.append((f"enc.blk.{index}.ffn_down", (width, ffn), Q.Q8_0 if index % 6 == 0 else Q.Q4_K))

    tokens = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    tokens += [f"▁word{index}" for index in range(len(tokens), pieces)]
    tokens += [f"[PAD{index}]" for index in range(pieces, vocabulary)]
    types = [TokenType.CONTROL, TokenType.CONTROL, TokenType.UNKNOWN, *[TokenType.NORMAL] * (pieces - 3)]
    keys = {
        "general.architecture": "t5encoder",
        "t5encoder.context_length": 512,
        "t5encoder.embedding_length": width,
        "t5encoder.feed_forward_length": ffn,
        "t5encoder.block_count": blocks,
        "t5encoder.attention.head_count": heads,
        "t5encoder.attention.key_length": width // heads,
        "t5encoder.attention.relative_buckets_count": buckets,
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-10.0] * vocabulary,
        "tokenizer.ggml.token_type": [*map(int, types), *[int(TokenType.UNUSED)] * (vocabulary - pieces)],
    }
    write_gguf(file, keys, [(f"{name}.weight", shape, qtype) for name, shape, qtype in entries])


@torch.no_grad()
def encode(file: str, tokens: int, dtype: str) -> dict:
    from transformers import T5EncoderModel  # noqa: F401  # It is imported on first use, which is not to be counted.

    before, watch = memory(), Stopwatch()
    encoder, tokenizer = load_text_encoder(file, device="cpu", dtype=getattr(torch, dtype))
    figures = {"Loading, s": watch.lap()}
    given = tokenizer("A cat on a mat", padding="max_length", max_length=tokens, return_tensors="pt")
    if not encoder(given.input_ids)[0].isfinite().all():
        raise ArithmeticError("The hidden states are not finite.")
    figures |= {"Encoding, s": watch.lap(), "Peak GB": (peak_resident() - before.resident) / 1e9}
    return figures | {"Private GB afterwards": (memory().private - before.private) / 1e9}


def text_encoder(file: Path, *, tokens: int = 512, dtype: DType = "float32", blocks: int = 24) -> Rows:
    """The memory to load 2.8 GB of T5-XXL's shapes and encode a prompt, which Flux pads to 512 tokens.

    It is a new process's peak beyond its imports, with the mapped pages counted.
    """
    if not file.exists():
        write_t5(file, blocks)
    figures, size = in_new_process(encode, file, tokens, dtype), file.stat().st_size / 1e9
    yield {"File, GB": size, **figures, "Peak over the file": at_most(figures["Peak GB"] / size, 1.2)}


if __name__ == "__main__":
    raise SystemExit(main(block, transformer, text_encoder))
