"""The Windows wheel under Wine against Linux. Run `make windows` first.

    python benchmarks/under_wine.py speed 11b.gguf
    python benchmarks/under_wine.py answers smollm2.gguf

--other puts an interpreter or a checkout in Wine's place, such as an environment with the Linux wheel.
"""

from functools import cache, partial
from pathlib import Path

from harness import ROOT, Python, Rows, Worker, alternate, at_least, equal, import_from, main
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import SHORT_PROMPT, Bench, setting

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Tell a story about a lighthouse keeper.",
    "Traduis en français : the garden is covered in snow.",
    "List the planets in order, with one fact about each.",
)


def wine_or(other: Path | None) -> Python:
    if other:
        return Python.at(other)
    wine = import_from(ROOT / "tools", "wine")
    return Python(wine.command(), wine.environment())


@cache
def loaded(model: str) -> Bench:
    return Bench(MllamaPipeline.from_single_file(model, device="cpu"))


def warm_up(model: str) -> dict:
    loaded(model).read_file()
    decode(model)
    return setting(loaded(model).pipe)


def decode(model: str) -> float:
    return loaded(model).decode().tokens_per_second


def prefill(model: str) -> float:
    return loaded(model).prefill()


def first_token(model: str) -> float:
    return loaded(model).run(SHORT_PROMPT, 1, image=loaded(model).image(1)).seconds_to_first_token


def answer(model: str, prompt: str) -> str:
    return loaded(model).pipe(prompt, temperature=0, max_new_tokens=128).texts[0]


def speed(model: Path, *, other: Path | None = None, rounds: int = 3, decode_rounds: int = 7) -> Rows:
    """Decoding, prefill and an image's first token. A speed is the median of the rounds' ratios."""
    with Worker() as linux, Worker(wine_or(other)) as wine:
        workers = {"Linux": linux, str(other or "Wine"): wine}
        for name, worker in workers.items():
            yield {"Side": name} | worker(warm_up, model)
        for label, measure, count, target in (
            ("Decode, tokens/s", decode, decode_rounds, 0.85),
            ("Prefill, tokens/s", prefill, rounds, None),
            ("First token, one tile, s", first_token, rounds, None),
        ):
            sides = {name: partial(worker, measure, model) for name, worker in workers.items()}
            figures = alternate(sides, count, pause=1)
            on_linux, on_wine = figures.values()
            ratio = on_linux / on_wine if measure is first_token else on_wine / on_linux
            yield {"": label, **figures, "Speed over Linux's": at_least(ratio, target)}


def answers(model: Path, *, other: Path | None = None) -> Rows:
    """Whether trained weights give the same greedy text on both."""
    with Worker() as linux, Worker(wine_or(other)) as wine:
        for prompt in PROMPTS:
            same = linux(answer, model, prompt) == wine(answer, model, prompt)
            yield {"Prompt": prompt, "The same answer": equal(same, True)}


if __name__ == "__main__":
    raise SystemExit(main(speed, answers))
