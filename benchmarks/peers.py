"""Time this package, Ollama and llama.cpp on one file, on Linux, and print each ratio to the better peer.

    python benchmarks/peers.py MODEL.gguf --ollama PROGRAM --llama-bench PROGRAM [--chart OUT.svg]

They take turns in each round, and figures are medians. Each image is encoded once, and Ollama does the same work for
any size, so it gets one. It needs three times the file's size of free disk, and exits with 1 on a missed target.
"""

import argparse
import multiprocessing
import os
import platform
import random
import statistics
import string
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from PIL import Image

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import BATCH, LONG_PROMPT, NEW_TOKENS, SHORT_PROMPT, Bench, peak_memory, setting
from rivals import llama_cpp, ollama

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
READ_SHARE, BATCH_GAIN, MEMORY_OVER_FILE = 0.85, 3, 1.2e9

Samples = dict[tuple[str, str], list[float]]  # By what was measured, and who ran it.


def fresh_text(bench: Bench, tokens: int) -> str:
    tokenizer, text = bench.client.prompter.tokenizer, ""
    while len(tokenizer.encode(text)) < tokens - 1:
        text += random.choice(string.ascii_lowercase + "    ")
    return text


def run(bench: Bench, server: ollama.Ollama, their_bench: llama_cpp.Bench, rounds: int) -> Samples:
    samples: Samples = defaultdict(list)

    def record(what: str, who: str, value: float) -> None:
        samples[what, who].append(value)
        print(f"{what}, {who}: {value:.3g}", file=sys.stderr)

    server.generate("warm", 2)
    for _ in range(rounds):
        record(PREFILL, LLAMA_CPP, their_bench.prefill(LONG_PROMPT))
        record(DECODE, LLAMA_CPP, their_bench.decode(NEW_TOKENS - 1))
        bench.run(4, 2)  # Reads back whatever of the file the peers pushed out of memory.
        record("read", "one stream", bench.read_rate(1))
        stats = bench.decode()
        record("read", "best", bench.read_limit())
        record("read", US, stats.bytes_per_second)
        record(DECODE, US, stats.tokens_per_second)
        record("batch", US, bench.decode(BATCH).tokens_per_second)
        record(DECODE, OLLAMA, server.generate(fresh_text(bench, 4), NEW_TOKENS)["tokens_per_second"])
        record(PREFILL, US, bench.prefill())
        record(PREFILL, OLLAMA, server.generate(fresh_text(bench, LONG_PROMPT), 1)["prefill_tokens_per_second"])

    def first_token(row: str, tiles: int) -> Image.Image:
        bench.read_file()  # So all of it counts towards our memory, too.
        image = bench.image(tiles)
        for what in row, f"second question, {tiles}-tile":
            record(what, US, bench.run(SHORT_PROMPT, 1, image=image).seconds_to_first_token)
        return image

    # Ollama goes between our two images, so that a drift in the machine's speed favours neither side.
    image = first_token(ONE_TILE, 1)
    seconds = server.generate(fresh_text(bench, SHORT_PROMPT), 1, image)["seconds_to_first_token"]
    for row in ONE_TILE, FOUR_TILES:
        record(row, OLLAMA, seconds)
    for _ in range(rounds):  # Both remember the image.
        record(AFTER, US, bench.run(SHORT_PROMPT, NEW_TOKENS, image=image).tokens_per_second)
        theirs = server.generate(fresh_text(bench, SHORT_PROMPT), NEW_TOKENS, image)
        record(AFTER, OLLAMA, theirs["tokens_per_second"])
    first_token(FOUR_TILES, 4)
    record("memory", US, peak_memory())
    record("memory", OLLAMA, server.peak_memory())
    return samples


def speeds(figures: dict[tuple[str, str], float], row: str) -> dict[str, float]:
    """Each program's speed, as a multiple of the better peer's."""
    power = -1 if ROWS[row][0] == "s" else 1
    rates = {who: figures[row, who] ** power for who in (US, OLLAMA, LLAMA_CPP) if (row, who) in figures}
    return {who: rate / max(rates[peer] for peer in rates if peer != US) for who, rate in rates.items()}


def report(figures: dict[tuple[str, str], float], file_size: int) -> bool:
    """Print a Markdown table, and say whether every target holds."""
    print(f"| | {US} | {OLLAMA} | {LLAMA_CPP} | Ratio | Target |\n|---|---|---|---|---|---|")
    held = []
    for row, (unit, target) in ROWS.items():
        cells = [
            f"{figures[row, who]:.3g} {unit}" if (row, who) in figures else "cannot" for who in (US, OLLAMA, LLAMA_CPP)
        ]
        if row == FOUR_TILES:
            cells[1] = "as for one tile"
        print(f"| {row} | {' | '.join(cells)} | {speeds(figures, row)[US]:.2f}x | {target}x |")
        held.append(speeds(figures, row)[US] >= target)
    ours, theirs = (figures["memory", who] - file_size for who in (US, OLLAMA))
    us, them, target = (f"file {extra / 1e9:+.1f} GB" for extra in (ours, theirs, MEMORY_OVER_FILE))
    print(f"| Peak memory | {us} | {them} | cannot | | {target} |")

    rate, plain, best = (figures["read", who] for who in (US, "one stream", "best"))
    gain = figures["batch", US] / figures[DECODE, US]
    again = [figures[f"second question, {tiles}-tile", US] for tiles in (1, 4)]
    print(
        f"\nDecoding reads {rate / 1e9:.1f} GB/s: {rate / best:.0%} of the best reading loop ({best / 1e9:.1f}), "
        f"{rate / plain:.0%} of a sequential one ({plain / 1e9:.1f}). Target {READ_SHARE:.0%}.\n"
        f"A batch of {BATCH} decodes {gain:.2f} times the tokens. Target {BATCH_GAIN}.\n"
        f"A second question starts in {again[0]:.1f} s after one tile, and {again[1]:.1f} s after four."
    )
    return all(held) and ours <= MEMORY_OVER_FILE and rate / best >= READ_SHARE and gain >= BATCH_GAIN


def draw(figures: dict[tuple[str, str], float], out: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (who, colour) in enumerate({US: "#0072b2", OLLAMA: "#e69f00", LLAMA_CPP: "#999999"}.items()):
        bars = {
            index + 0.27 * (place - 1): speeds(figures, row)[who]
            for index, row in enumerate(ROWS)
            if (row, who) in figures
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
        figure.savefig(partial := out.with_suffix(f".partial{out.suffix}"), metadata={"Date": None, "Creator": None})
    partial.replace(out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a one-file MLlama GGUF with 560-pixel tiles")
    parser.add_argument("--ollama", type=Path, required=True, help="version 0.20.7 runs this model")
    parser.add_argument("--llama-bench", type=Path, required=True, help="built on this machine")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    args = parser.parse_args()

    bench, threads = Bench(MllamaPipeline.from_single_file(args.model, device="cpu")), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as name, ollama.serve(args.ollama, args.model, Path(name), threads) as server:
        # In another process, since a second map of the file would count towards our memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(llama_cpp.write_text_layers, args.model, text := Path(name, "text.gguf")).result()
        os.sync()
        their_bench = llama_cpp.Bench(args.llama_bench, text, threads)
        figures = {
            key: statistics.median(values) for key, values in run(bench, server, their_bench, args.rounds).items()
        }
        print(*(f"{key} {value}" for key, value in setting(bench.pipe).items()), platform.release(), sep=", ")
        print(f"Ollama {server.request('version')['version']}, llama.cpp {their_bench.version}\n")
    held = report(figures, args.model.stat().st_size)
    if args.chart:
        draw(figures, args.chart)
    return int(not held)


if __name__ == "__main__":
    raise SystemExit(main())
