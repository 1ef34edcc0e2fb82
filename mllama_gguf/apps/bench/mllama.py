"""Times a language model. Every request has fresh tokens and images, so no cache helps unasked."""

import random
import statistics
import time
from collections.abc import Callable

from PIL import Image

from mllama_gguf.apps.bench.report import (
    REPORT_VERSION,
    Report,
    model_setting,
    peak_gpu_memory,
    peak_memory,
    reset_peak_gpu_memory,
    table,
)
from mllama_gguf.apps.warmup import warm_up
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.results import Stats
from mllama_gguf.pipeline import MllamaPipeline, client_of
from mllama_gguf.quant import library

SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS, BATCH, ROUNDS = 16, 256, 17, 4, 3


class Bench:
    def __init__(self, pipe: MllamaPipeline) -> None:
        self.pipe, self.client, self._random = pipe, client_of(pipe), random.Random(0)

    def requests(
        self, tokens: int, new_tokens: int, *, rows: int = 1, image: Image.Image | None = None
    ) -> list[Request]:
        """One call of `rows` prompts of `tokens` random tokens, with no stop before `new_tokens`.

        They speculate only if the pipeline was given a `draft`. Answers to noise repeat themselves, which flatters it.
        """
        start, prompter, prompts = time.perf_counter(), self.client.prompter, []
        tokenizer, special = prompter.tokenizer, set(prompter.tokenizer.special.values())
        words = [token for token in range(min(self.pipe.model.text_config.vocab_size, 1000)) if token not in special]
        for _ in range(rows):
            head = [tokenizer.bos_id, tokenizer.image_id if image else None]
            ids = [token for token in head if token is not None]
            ids += self._random.choices(words, k=tokens - len(ids))
            prompts.append(prompter.from_ids(ids, [image] if image else []))
        options = {"temperature": 0, "max_new_tokens": new_tokens, "repetition_penalty": 1, "stop": None}
        requests = self.client.requests(prompts, options, start=start, ignore_eos=True)
        for request in requests:
            request.speculates = self.client.draft is not None
        return requests

    def run(self, tokens: int, new_tokens: int, *, rows: int = 1, image: Image.Image | None = None) -> Stats:
        return self.client.complete(self.requests(tokens, new_tokens, rows=rows, image=image)).stats

    def decode(self, rows: int = 1) -> Stats:
        return self.run(2, NEW_TOKENS, rows=rows)

    def prefill(self) -> float:
        """Tokens a second."""
        self.pipe.reset()
        return LONG_PROMPT / self.run(LONG_PROMPT, 1).seconds_to_first_token

    def image(self, tiles: int) -> Image.Image:
        config = self.client.prompter.vision()
        if not 0 < tiles <= config.max_tiles:
            raise ValueError(f"This model takes images of 1 to {config.max_tiles} tiles, not {tiles}.")
        if tiles > (most := self.client.prompter.max_tiles or tiles):
            raise ValueError(f"An image of {tiles} tiles would be shrunk to fit max_tiles={most}.")
        rows, columns = min((grid for grid in config.grids if grid[0] * grid[1] == tiles), key=sum)
        size = columns * config.tile_size, rows * config.tile_size
        return Image.frombytes("RGB", size, self._random.randbytes(3 * size[0] * size[1]))

    def ask_twice(self, image: Image.Image) -> Report:
        first = self.run(SHORT_PROMPT, NEW_TOKENS, image=image)
        return {
            "seconds_to_first_token": first.seconds_to_first_token,
            "tokens_per_second": first.tokens_per_second,
            "seconds_to_second_answer": self.run(SHORT_PROMPT, 1, image=image).seconds_to_first_token,
        }

    def read_file(self) -> None:
        """Bring every page of the weights into memory."""
        for tensor in self.pipe.model.state_dict().values():
            tensor.flatten()[::1024].clone()

    def read_rate(self, streams: int) -> float | None:
        """Bytes a second, only reading the weights of a decoding step, in `streams` places at once on each thread."""
        if not all(weight.is_cpu for weight in self.pipe.model.parameters()) or library.why_unavailable():
            return None
        weights = [weight.contiguous() for weight in self.client.network.decoding_weights(with_images=False)]
        start = time.perf_counter()
        for weight in weights:
            library.read(weight, streams)
        return sum(weight.nbytes for weight in weights) / (time.perf_counter() - start)

    def read_limit(self) -> float | None:
        return max(self.read_rate(streams) or 0 for streams in library.READ_STREAMS) or None


def setting(pipe: MllamaPipeline) -> Report:
    return model_setting(pipe.model, pipe.dtype)


def measure(pipe: MllamaPipeline, tiles: int | None, *, compiled: bool, say: Callable[[str], None]) -> Report:
    """`tiles` is 0 for no image, or None for one tile if the model takes images."""
    bench = Bench(pipe)
    if pipe.config.max_length <= LONG_PROMPT:
        raise ValueError(f"The benchmark needs a max_length above {LONG_PROMPT}, got {pipe.config.max_length}.")
    tiles = int(pipe.model.v is not None) if tiles is None else tiles
    image = bench.image(tiles) if tiles else None

    if compiled:
        pipe.compile()
    warm_up(bench.client, images=image is not None, batches=True)
    if image:
        bench.read_file()
    reset_peak_gpu_memory()

    rounds = []
    for number in range(ROUNDS):
        say(f"Text, round {number + 1} of {ROUNDS}")
        one, limit = bench.decode(), bench.read_limit()
        rounds.append(
            {
                "tokens_per_second": one.tokens_per_second,
                "bytes_per_second": one.bytes_per_second,
                "read_limit": limit,
                "batch_tokens_per_second": bench.decode(BATCH).tokens_per_second,
                "prefill_tokens_per_second": bench.prefill(),
            }
        )
    text = {name: first and statistics.median(each[name] or 0 for each in rounds) for name, first in rounds[0].items()}
    if image:
        say("An image")
    return {
        "version": REPORT_VERSION,
        "kind": "mllama",
        **setting(pipe),
        "compiled": compiled,
        "speculative": bool(bench.client.draft),
        "text": text,
        "picture": image and {"tiles": tiles, **bench.ask_twice(image)},
        "peak_gpu_memory": peak_gpu_memory(),
        "peak_memory": peak_memory(),
    }


def render(report: Report) -> str:
    text, image = report["text"], report["picture"]
    decode = f"{text['tokens_per_second']:.2f} tokens/s, {text['bytes_per_second'] / 1e9:.1f} GB/s"
    if limit := text["read_limit"]:
        decode += f", {text['bytes_per_second'] / limit:.0%} of the {limit / 1e9:.1f} GB/s of only reading"
    batch = text["batch_tokens_per_second"]
    rows = [
        ("Decode", decode),
        (f"Decode, batch of {BATCH}", f"{batch:.2f} tokens/s, {batch / text['tokens_per_second']:.1f} times as many"),
        (f"Prefill, {LONG_PROMPT} tokens", f"{text['prefill_tokens_per_second']:.1f} tokens/s"),
    ]
    if image:
        times = "first token in {seconds_to_first_token:.2f} s, then {tokens_per_second:.2f} tokens/s"
        rows.append((f"Image, {image['tiles']}-tile", times.format_map(image)))
        rows.append(("Second question", f"first token in {image['seconds_to_second_answer']:.2f} s"))
    return table(report, rows)
