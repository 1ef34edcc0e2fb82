"""What continuous batching and the shared caches give, on a file of the 11B's shapes.

    python benchmarks/engine.py {batches,clients,latency,growth,images} 11b.gguf

Nothing speculates, since answers from random weights repeat themselves, which would flatter it.
"""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

import servers
from harness import (
    Rows,
    Samples,
    Stopwatch,
    alternate,
    at_least,
    at_most,
    equal,
    main,
    memory,
    repeat,
    sample_during,
    seconds,
)
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import Bench, setting
from mllama_gguf.pipeline import client_of

CLIENTS, TILE = 8, 560
BATCH_GAINS = {1: None, 2: 1.75, 4: 3, 8: 4}
NUMBERS = itertools.count(100)  # So that no prompt is asked twice.


def noise(side: int, seed: int) -> Image.Image:
    return Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side))


def batches(model: Path, *, rounds: int = 5) -> Rows:
    """Tokens a second when several rows of text decode together, against one row."""
    bench = Bench(MllamaPipeline.from_single_file(model, device="cpu"))
    yield setting(bench.pipe)
    bench.read_file()
    bench.run(4, 2)
    rates = alternate({rows: lambda rows=rows: bench.decode(rows).tokens_per_second for rows in BATCH_GAINS}, rounds)
    for rows, target in BATCH_GAINS.items():
        yield {"Rows": rows, "Tokens/s": rates[rows], "Gain": at_least(rates[rows] / rates[1], target)}


def clients(model: Path, *, tokens: int = 128, rounds: int = 3) -> Rows:
    """Tokens a second over HTTP for eight clients, against one.

    A rate is by the wall clock, from asking until the last answer, so it counts each short prompt's prefill.
    """
    with servers.ours(model, "--no-draft") as server, ThreadPoolExecutor(CLIENTS) as pool:

        def rate(count: int) -> float:
            watch, prompts = Stopwatch(), map(str, itertools.islice(NUMBERS, count))
            replies = pool.map(lambda prompt: server.generate(prompt, tokens, raw=True), prompts)
            return sum(reply["eval_count"] for reply in replies) / watch.elapsed()

        server.generate("Hi", 2)
        many, one = alternate({count: partial(rate, count) for count in (CLIENTS, 1)}, rounds, pause=1).values()
    yield {"Eight clients, tokens/s": many, "One client": one, "Gain": at_least(many / one, 3)}


def latency(model: Path) -> Rows:
    """A short request's extra wait for its first token, while another's image of four tiles is encoded.

    Short requests arrive 2 to 10 s apart, at random, all through the encoding.
    """
    with servers.ours(model, "--no-draft") as server:
        chance, image = random.Random(0), servers.encoded(noise(2 * TILE, 0), "JPEG")

        def first_token() -> float:
            return seconds(server.generate, f"{next(NUMBERS)} is what?", 1)

        def extra_wait() -> float:
            time.sleep(chance.uniform(1, 9))
            return first_token() - float(alone)

        server.generate("Hi", 2)
        alone = repeat("alone", first_token, 5)
        encoding, waits = sample_during(partial(seconds, server.generate, "What?", 1, images=[image]), extra_wait, 1)
    yield {"Alone, s": alone, "Encoding, s": encoding, "Extra wait, s": waits, "At worst": at_most(max(waits), 5)}


def growth(model: Path) -> Rows:
    """The private memory that "Hi" adds to a new server, over the first 32 tokens of an answer of any length."""
    with servers.ours(model, "--no-draft") as server:
        before = memory(server.process).private
        with server.http.stream("POST", "/api/generate", json={"model": "m", "prompt": "Hi"}) as reply:
            held = Samples(memory(server.process).private for _ in itertools.islice(reply.iter_lines(), 32))
            reply.raise_for_status()
    yield {"Added, MB": at_most((max(held) - before) / 1e6, 100)}


def images(model: Path) -> Rows:
    """Whether an image is encoded once and held once. A has four tiles, and B one."""
    pipe, a, b = MllamaPipeline.from_single_file(model, draft=False), noise(2 * TILE, 1), noise(TILE, 2)
    pipe.set_progress_bar_config(disable=True)

    def ask(image: Image.Image, questions: int = 1) -> float:
        prompts = [f"{next(NUMBERS)} is what?" for _ in range(questions)]
        return pipe(prompts, [image] * questions, max_new_tokens=4).stats.seconds_to_first_token

    def cached_megabytes() -> float:
        layers = client_of(pipe).engine.worker.image_cache.pool.layers
        return sum(tensor.nbytes for layer in layers for tensor in layer) / 1e6

    first_tokens, one = {"A, s": ask(a)}, cached_megabytes()
    ask(a, CLIENTS)
    eight = cached_megabytes()
    first_tokens |= {"B": ask(b), "A again": ask(a), "B again": ask(b)}
    encodings = sum(each > first_tokens["B"] / 4 for each in first_tokens.values())
    yield first_tokens | {"Encodings": equal(encodings, 2)}
    yield {"Image KV for one question, MB": one, "For eight": eight, "Ratio": at_most(eight / one, 1.2)}


if __name__ == "__main__":
    raise SystemExit(main(batches, clients, latency, growth, images))
