"""Time this package, Ollama and llama.cpp on one file, and give each ratio to the better peer.

    python benchmarks/peers.py 11b.gguf --ollama PROGRAM --llama-bench PROGRAM [--chart OUT.svg]

The file is an MLlama with 560-pixel tiles, which Ollama 0.20.7 runs. Build `llama-bench` on the same machine. The three
take turns, and figures are medians. Each image is encoded once, and Ollama does the same work for any size, so it gets
one. It needs three times the file's size of free disk, and matplotlib for the chart.
"""

import json
import os
import random
import string
import tempfile
from functools import partial
from pathlib import Path

import gguf
import torch
from PIL import Image

import servers
from harness import (
    Rows,
    Stopwatch,
    alternate,
    at_least,
    at_most,
    descendants,
    in_new_process,
    log,
    main,
    peak_resident,
    run,
)
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import BATCH, LONG_PROMPT, NEW_TOKENS, SHORT_PROMPT, Bench, setting
from random_weights import write_gguf

US, OLLAMA, LLAMA_CPP = "mllama-gguf", "Ollama", "llama.cpp"
DECODE, PREFILL, AFTER = "Decode, text", f"Prefill, {LONG_PROMPT} tokens", "Decode after a one-tile image"
ONE_TILE, FOUR_TILES = "First token, one-tile image", "First token, four-tile image"
ROWS = {
    DECODE: ("tokens/s", 1.2),
    AFTER: ("tokens/s", 3),
    PREFILL: ("tokens/s", 1.4),
    ONE_TILE: ("s", 8),
    FOUR_TILES: ("s", 3),
}
LLAMA_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.layer_norm_rms_epsilon",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.freq_base",
)

Figures = dict[str, dict[str, float]]  # By the program, and then by what was measured.


def write_text_layers(model: str, out: str) -> None:
    """A `llama` with no vocabulary, of the bytes that text without an image reads. llama.cpp can run no more."""
    file = gguf.GGUFReader(model)
    config = {key.removeprefix("mllama."): field.contents() for key, field in file.fields.items() if "mllama." in key}
    kept = [index for index in range(config["block_count"]) if index not in config["attention.cross_attention_layers"]]
    prefixes = {f"blk.{old}.": f"blk.{new}." for new, old in enumerate(kept)}
    prefixes |= {name: name for name in ("token_embd.", "output.", "output_norm.", "rope_freqs.")}
    tensors = {
        tensor.name.replace(old, new): tensor
        for tensor in file.tensors
        for old, new in prefixes.items()
        if tensor.name.startswith(old)
    }
    shapes = {name: tuple(tensor.shape[::-1].tolist()) for name, tensor in tensors.items()}
    shapes["token_embd.weight"] = shapes["output.weight"]  # Without the rows for the image's token.
    keys = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    keys |= {"llama.block_count": len(kept), "llama.vocab_size": shapes["output.weight"][0]}
    keys |= {f"llama.{name}": config[name] for name in LLAMA_KEYS}
    entries = [(name, shapes[name], tensor.tensor_type) for name, tensor in tensors.items()]
    write_gguf(Path(out), keys, entries, lambda _, name, shape, qtype: tensors[name].data[: shape[0]])


def llama_cpp_text(program: Path, model: Path) -> dict[str, float]:
    """By `llama-bench`, with its defaults."""
    figures = {}
    for name, prompt, new_tokens in (PREFILL, LONG_PROMPT, 0), (DECODE, 0, NEW_TOKENS - 1):
        flags = "-t", torch.get_num_threads(), "-p", prompt, "-n", new_tokens, "-r", 1, "-o", "json"
        (result,) = json.loads(run(program, "-m", model, *flags).stdout)
        figures[name] = result["avg_ts"]
    log(f"llama.cpp build {result['build_number']} ({result['build_commit']})")
    return figures


def our_text(bench: Bench) -> dict[str, float]:
    bench.run(4, 2)  # Reads back whatever of the file the peers pushed out of memory.
    stats = bench.decode()
    figures = {DECODE: stats.tokens_per_second, "read": stats.bytes_per_second, "read limit": bench.read_limit()}
    return figures | {"batch": bench.decode(BATCH).tokens_per_second, PREFILL: bench.prefill()}


def ask_ollama(server: servers.Server, bench: Bench, tokens: int, new: int, image: Image.Image | None = None) -> dict:
    """With a fresh prompt. The first token is timed by the wall clock, as Ollama's figures leave the encoder out."""
    prompt, fields = "", {"raw": True, "keep_alive": -1, "images": [servers.encoded(image)] if image else []}
    while len(bench.pipe.processor.tokenizer.encode(prompt, add_special_tokens=False)) < tokens - 1:
        prompt += random.choice(string.ascii_lowercase + "    ")
    watch, options = Stopwatch(), {"num_thread": torch.get_num_threads(), "num_ctx": 2048}
    reply = server.generate(f"[img-0]{prompt}" if image else prompt, new, options=options, **fields)
    seconds, decoding = watch.elapsed(), reply.get("eval_duration", 0) / 1e9
    if reply["eval_count"] < new:
        raise SystemExit(f"Ollama stopped after {reply['eval_count']} of {new} tokens.")
    return {
        "first token": seconds - decoding,
        DECODE: (new - 1) / decoding if new > 1 else 0,
        PREFILL: reply["prompt_eval_count"] / reply["prompt_eval_duration"] * 1e9,
    }


def measure(bench: Bench, server: servers.Server, llama_bench: Path, text_layers: Path, rounds: int) -> Figures:
    figures, ollama = {US: {}, OLLAMA: {}, LLAMA_CPP: {}}, partial(ask_ollama, server, bench)

    def take_turns(sides: dict) -> None:
        for who, results in alternate(sides, rounds).items():
            figures[who] |= {name: float(results.field(name)) for name in results[0]}

    def first_token(row: str, tiles: int) -> Image.Image:
        bench.read_file()  # So all of it counts towards our memory, too.
        image = bench.image(tiles)
        for name in row, f"again, {tiles}":
            figures[US][name] = bench.run(SHORT_PROMPT, 1, image=image).seconds_to_first_token
        return image

    ollama(4, 2)
    take_turns(
        {
            LLAMA_CPP: partial(llama_cpp_text, llama_bench, text_layers),
            US: partial(our_text, bench),
            OLLAMA: lambda: {DECODE: ollama(4, NEW_TOKENS)[DECODE], PREFILL: ollama(LONG_PROMPT, 1)[PREFILL]},
        }
    )
    # Ollama goes between our two images, so that a drift in the machine's speed favours neither side.
    image = first_token(ONE_TILE, 1)
    figures[OLLAMA] |= dict.fromkeys([ONE_TILE, FOUR_TILES], ollama(SHORT_PROMPT, 1, image)["first token"])
    take_turns(  # Both remember the image.
        {
            US: lambda: {AFTER: bench.run(SHORT_PROMPT, NEW_TOKENS, image=image).tokens_per_second},
            OLLAMA: lambda: {AFTER: ollama(SHORT_PROMPT, NEW_TOKENS, image)[DECODE]},
        }
    )
    first_token(FOUR_TILES, 4)
    figures[US]["memory"] = peak_resident()
    figures[OLLAMA]["memory"] = max(peak_resident(runner.pid) for runner in descendants(server.process))
    return figures


def speeds(figures: Figures, row: str) -> dict[str, float]:
    """Each program's speed, as a multiple of the better peer's."""
    rates = {who: own[row] ** (-1 if ROWS[row][0] == "s" else 1) for who, own in figures.items() if row in own}
    return {who: rate / max(rates[peer] for peer in rates if peer != US) for who, rate in rates.items()}


def draw(figures: Figures, out: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (who, colour) in enumerate({US: "#0072b2", OLLAMA: "#e69f00", LLAMA_CPP: "#999999"}.items()):
        bars = {
            index + 0.27 * (place - 1): speeds(figures, row)[who]
            for index, row in enumerate(ROWS)
            if row in figures[who]
        }
        axes.bar_label(
            axes.barh(list(bars), list(bars.values()), 0.27, color=colour, label=who), fmt="%.1fx", padding=2, size=8
        )
    axes.set_yticks(range(len(ROWS)), list(ROWS))
    axes.set_xlabel("Speed, as a multiple of the better peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(unfinished := out.with_suffix(f".partial{out.suffix}"), metadata={"Date": None, "Creator": None})
    unfinished.replace(out)


def peers(model: Path, *, ollama: Path, llama_bench: Path, rounds: int = 5, chart: Path | None = None) -> Rows:
    bench = Bench(MllamaPipeline.from_single_file(model, device="cpu"))
    with tempfile.TemporaryDirectory() as folder, servers.ollama(ollama, model) as server:
        yield setting(bench.pipe) | {OLLAMA: server.http.get("/api/version").json()["version"]}
        # In another process, since a second map of the file would count towards our memory.
        in_new_process(write_text_layers, model, text_layers := Path(folder, "text.gguf"))
        os.sync()
        figures = measure(bench, server, llama_bench, text_layers, rounds)

    for row, (unit, target) in ROWS.items():
        cells = {who: own.get(row, "cannot") for who, own in figures.items()}
        yield {"": f"{row}, {unit}", **cells, "Ratio to the better": at_least(speeds(figures, row)[US], target)}
    beyond = {who: (figures[who]["memory"] - model.stat().st_size) / 1e9 for who in (US, OLLAMA)}
    yield {"": "Peak memory beyond the file, GB", US: at_most(beyond[US], 1.2), OLLAMA: beyond[OLLAMA]}
    ours = figures[US]
    for label, value in {
        "Decoding reads, GB/s": ours["read"] / 1e9,
        "That, over the best loop that only reads": at_least(ours["read"] / ours["read limit"], 0.85),
        f"Tokens a second in a batch of {BATCH}, over one row's": at_least(ours["batch"] / ours[DECODE], 3),
        "A second question's first token, one tile, s": ours["again, 1"],
        "The same, four tiles": ours["again, 4"],
    }.items():
        yield {"": label, US: value}
    if chart:
        draw(figures, chart)


if __name__ == "__main__":
    raise SystemExit(main(peers))
