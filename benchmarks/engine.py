"""What continuous batching and the shared caches give, on a file of the 11B's shapes.

    python benchmarks/engine.py 11b.gguf [--baseline PYTHON] [--rounds 7] [--tokens 128] [--only STAGE]...

`--baseline` is the interpreter of an environment with another version, whose server takes turns with this one's.
It exits with 1 if a target is missed.
"""

import argparse
import base64
import io
import itertools
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from PIL import Image

from mllama_gguf import MllamaPipeline
from mllama_gguf.pipeline import client_of

CLIENTS, TOKENS, TILE = 8, 32, 560
STAGES = "memory", "one client", "eight clients", "latency", "images"
NUMBERS = itertools.count(100)  # So that no prompt is asked twice.


def noise(side: int, seed: int) -> bytes:
    data = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)).save(data, "JPEG")
    return data.getvalue()


def private_mb(process: psutil.Process) -> float:
    """Less the pages of mapped files."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def judge(label: str, figure: str, met: bool) -> bool:
    print(f"{label}: {figure}{'' if met else '. MISSED'}", flush=True)
    return met


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    http: httpx.Client

    def ask(self, prompt: str, tokens: int, **fields: object) -> int:
        """The number of new tokens."""
        body = {"model": "m", "prompt": prompt, "stream": False, "options": {"num_predict": tokens, "temperature": 0}}
        reply = self.http.post("/api/generate", json=body | fields, timeout=None)
        return reply.raise_for_status().json()["eval_count"]

    def rate(self, clients: int, tokens: int = TOKENS) -> float:
        """Tokens a second by the wall clock, from asking until the last answer, after prompts of a few tokens."""
        time.sleep(1)  # Another server's threads spin for a while before they sleep.
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            total = sum(pool.map(lambda _: self.ask(str(next(NUMBERS)), tokens, raw=True), range(clients)))
        return total / (time.perf_counter() - start)

    def first_token(self) -> float:
        start = time.perf_counter()
        self.ask(f"{next(NUMBERS)} is what?", 1)
        return time.perf_counter() - start


@contextmanager
def serving(python: str, model: Path, *flags: str) -> Iterator[Server]:
    # -P leaves out the working folder.
    command = [python, "-P", "-m", "mllama_gguf", "serve", model, "--port", "0", *flags]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with httpx.Client(base_url=url, trust_env=False) as http:
                yield Server(process, http)
        finally:
            process.terminate()


def without_drafts(python: str) -> list[str]:
    """The flag for that, if the version that `python` has speculates at all."""
    usage = subprocess.check_output([python, "-P", "-m", "mllama_gguf", "serve", "--help"], text=True)
    return ["--no-draft"] * ("--no-draft" in usage)


def in_turns(rounds: int, first: Callable[[], float], second: Callable[[], float]) -> list[list[float]]:
    """The figures of each, and their ratios."""
    figures = {first: [], second: []}
    for number in range(rounds):
        for side in list(figures)[:: -1 if number % 2 else 1]:
            figures[side].append(side())
    return [*figures.values(), [a / b for a, b in zip(*figures.values(), strict=True)]]


def growth_for_hi(server: Server) -> float:
    """The peak, in MB, while a new server starts on an answer of any length."""
    before, peak = private_mb(server.process), 0.0
    with server.http.stream("POST", "/api/generate", json={"model": "m", "prompt": "Hi"}, timeout=None) as reply:
        for _ in itertools.islice(reply.raise_for_status().iter_lines(), TOKENS):
            peak = max(peak, private_mb(server.process))
    return peak - before


def memory(server: Server) -> bool:
    growth = growth_for_hi(server)
    return judge('"Hi" adds', f"{growth:.0f} MB", growth < 100)


def one_client(server: Server, baseline: Server, rounds: int) -> bool:
    ours, theirs, ratios = in_turns(rounds, lambda: server.rate(1), lambda: baseline.rate(1))
    figure = f"{spread(ours)} tokens/s, the baseline {spread(theirs)}, ratio {spread(ratios)}"
    return judge("One client", figure, statistics.median(ratios) >= 0.97)


def eight_clients(server: Server, rounds: int, tokens: int) -> bool:
    many, one, ratios = in_turns(rounds, lambda: server.rate(CLIENTS, tokens), lambda: server.rate(1, tokens))
    figure = f"{spread(many)} tokens/s, one client {spread(one)}, ratio {spread(ratios)}"
    return judge("Eight clients", figure, statistics.median(ratios) >= 3)


def latency(server: Server) -> bool:
    """Short requests keep arriving, at random, all through another's encoding of four tiles."""
    alone, waits, chance = statistics.median(server.first_token() for _ in range(5)), [], random.Random(0)
    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(server.ask, "What?", 1, images=[base64.b64encode(noise(2 * TILE, 0)).decode()])
        while time.sleep(chance.uniform(2, 10)) or not looking.done():
            waits.append(server.first_token() - alone)
        looking.result()
    figure = f"{alone:.2f} s alone, and {spread(waits)} s more for {len(waits)} requests during an encoding"
    return judge("A short request's first token", figure, max(waits) <= 5)


def images(model: Path) -> bool:
    """In this process, where the cache's own size can be read. A has four tiles, and B one."""
    pipe, a, b = MllamaPipeline.from_single_file(model), noise(2 * TILE, 1), noise(TILE, 2)
    pipe.set_progress_bar_config(disable=True)

    def ask(image: bytes, questions: int = 1) -> float:
        prompts = [f"{next(NUMBERS)} is what?" for _ in range(questions)]
        return pipe(prompts, [image] * questions, max_new_tokens=4).stats.seconds_to_first_token

    def held() -> tuple[float, float]:
        layers = client_of(pipe).engine.worker.image_cache.pool.layers
        return sum(tensor.nbytes for layer in layers for tensor in layer) / 1e6, private_mb(psutil.Process())

    seconds, one = [ask(a)], held()
    ask(a, CLIENTS)
    eight = held()
    seconds += map(ask, (b, a, b))
    encodings = sum(each > seconds[1] / 4 for each in seconds)
    times = ", ".join(f"{each:.1f}" for each in seconds)
    sizes = f"{eight[0]:.0f} MB of image KV, and {one[0]:.0f} for one; the process grew by {eight[1] - one[1]:.0f} MB"
    met = judge("A, B, A, B", f"first tokens in {times} s, so {encodings} encodings", encodings == 2)
    return judge("Eight questions on A", sizes, eight[0] < 1.2 * one[0]) and met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128, help="in each of the eight clients' answers")
    parser.add_argument("--only", action="append", choices=STAGES)
    args = parser.parse_args()
    stages, met = args.only or STAGES, True
    with serving(sys.executable, args.model, "--no-draft") as server:  # Random weights would flatter lookup.
        if "memory" in stages:
            met &= memory(server)
        server.rate(1)  # It reads the file.
        if "one client" in stages and args.baseline:
            with serving(args.baseline, args.model, *without_drafts(args.baseline)) as baseline:
                print(f'In the baseline, "Hi" adds {growth_for_hi(baseline):.0f} MB', flush=True)
                met &= one_client(server, baseline, args.rounds)
        if "eight clients" in stages:
            met &= eight_clients(server, args.rounds, args.tokens)
        if "latency" in stages:
            met &= latency(server)
    if "images" in stages:
        met &= images(args.model)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
