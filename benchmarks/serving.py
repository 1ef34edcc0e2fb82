"""The server under many clients, under the largest and worst requests, and beside Ollama on odd ones.

python benchmarks/serving.py soak [--source SOURCE]
python benchmarks/serving.py limits [--only WORD ...]
python benchmarks/serving.py like-ollama PROGRAM smollm2.gguf  # Ollama 0.20.7, which cannot load the demo model.
"""

import itertools
import json
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import httpx
import ollama
import openai
from PIL import Image

import servers
from harness import ROOT, Check, Rows, Samples, at_most, equal, main, memory, repeat, sample_during
from servers import MODEL_NAME, encoded

CLIENTS, CASES, TOKENS = 32, 96, 16


def noise(seed: int) -> str:
    rng = random.Random(seed)
    size = rng.randint(30, 900), rng.randint(30, 900)
    return encoded(Image.frombytes("RGB", size, rng.randbytes(size[0] * size[1] * 3)), "JPEG")


class Clients:
    def __init__(self, url: str) -> None:
        self.ollama = ollama.Client(url, trust_env=False)
        plain = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=plain)
        self.images = [[noise(case)] * (case % 3) for case in range(CASES)]

    def ask(self, case: int) -> str:
        prompt, sampling = f"Question {case // 4}", {"temperature": case % 3 / 2, "seed": case}
        if case % 8 == 7:
            try:
                return self.ollama.generate("m", prompt, images=[b"junk" * 9999]).response
            except ollama.ResponseError as error:
                return str(error)
        if case % 2:
            options = sampling | {"num_predict": TOKENS}
            return self.ollama.generate("m", prompt, images=self.images[case], options=options).response
        urls = (f"data:image/jpeg;base64,{data}" for data in self.images[case])
        content = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": prompt},
        ]
        leaves, messages = case % 8 == 2, [{"role": "user", "content": content}]
        sampling["max_tokens"] = 4000 if leaves else TOKENS
        with self.openai.chat.completions.create(model="m", messages=messages, stream=True, **sampling) as stream:
            chunks = itertools.islice(stream, 3 if leaves else None)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def soak(*, source: str = str(ROOT / "tests/data/tiny-q4_k_m.gguf"), rounds: int = 12) -> Rows:
    """Whether each of 32 clients at once gets its solo answer, and whether memory stays flat after the second round.

    Of every eight requests one leaves mid-stream and one is bad. The default model is random, so any mix-up changes its
    answer.
    """
    with servers.ours(source) as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients, health = Clients(str(server.http.base_url).rstrip("/")), Samples()
        solo = list(map(clients.ask, range(CASES)))

        def ask_all(seed: int) -> dict:
            order = random.Random(seed).sample(range(CASES), CASES)
            answers, waits = sample_during(lambda: list(pool.map(clients.ask, order)), server.health_seconds, 0.1)
            health.extend(waits)
            wrong = sum(answer != solo[case] for case, answer in zip(order, answers, strict=True))
            return {"wrong": wrong, "MB": memory(server.process).resident / 1e6}

        results = repeat("requests", ask_all, range(rounds))
    resident = results.field("MB")
    yield {
        "Requests": rounds * CASES,
        "Unlike their solo answer": equal(sum(results.field("wrong")), 0),
        "MB after a round": resident,
        "Growth": at_most(resident[-1] / resident[:2][-1], 1.02),
        "Health, s": health,
    }


MAX_MEMORY, SECONDS, SIDE = 3 * 10**9, 2, 16383
MOST = (128 << 20) - 1000  # Characters in a body.


@cache
def image(mode: str, kind: str, size: tuple[int, int] = (SIDE, SIDE), **options: object) -> str:
    return encoded(Image.new(mode, size), kind, **options)


def images(count: int, *args: object, **options: object) -> Callable[[], dict]:
    return lambda: {"images": [image(*args, **options)] * count}


def chain(count: int) -> dict:
    links = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(count)}
    return {"format": {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {}}}}


def properties(count: int, objects: int = 1) -> dict:
    each = {"type": "object", "properties": dict.fromkeys(map(str, range(count)), True)}
    return {"format": {"type": "array", "prefixItems": [each] * objects, "minItems": objects}}


def messages(count: int) -> dict:
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(count)]}


WITHIN = {
    "4 transparent PNGs of 268 million pixels": images(4, "P", "PNG", transparency=0, bits=1),
    "an RGBA PNG of that size": images(1, "RGBA", "PNG", compress_level=1),
    "a 16-bit PNG of that size": images(1, "I;16", "PNG", compress_level=1),
    "a JPEG of that size": images(1, "RGB", "JPEG"),
    "a float TIFF of that size": images(1, "F", "TIFF", compression="tiff_adobe_deflate"),
    "a progressive JPEG of 134 million pixels": images(1, "RGB", "JPEG", (16384, 8192), progressive=True),
    "a WebP of 67 million pixels": images(1, "RGB", "WEBP", (8192, 8192), method=0),
    "a PNG of a million rows": images(1, "1", "PNG", (256, 1 << 20)),
    "a BMP that fills the body": images(1, "RGB", "BMP", (5600, 5600)),
    "a schema of 990 levels": partial(chain, 330),
    "a schema of 10,000 properties": partial(properties, 1999, 5),
    "a prompt of 8,000 tokens": lambda: {"prompt": "x" * 8000},
    "999 messages": partial(messages, 999),
}
PAST = {
    "3 million numbers for an image": lambda: {"images": [137] * 3_000_000},
    "250,000 numbers for an image": lambda: {"images": [137] * 250_000},
    "40 million empty lists": lambda: {"images": [[]] * 40_000_000},
    "a million messages": partial(messages, 10**6),
    "80,000 messages": partial(messages, 80_000),
    "8,000 messages": partial(messages, 8000),
    "a prompt that fills the body": lambda: {"prompt": "x" * MOST},
    "the same with an emoji": lambda: {"prompt": "😀" + "x" * MOST},
    "the same in escapes and commas": lambda: {"prompt": '",' * (MOST // 3)},
    "8 million halves of surrogate pairs": lambda: {"prompt": "\ud800" * 8_000_000},
    "a body full of commas": lambda: {"prompt": "," * MOST},
    "a prompt of a million characters": lambda: {"prompt": "x " * 500_000},
    "a schema of 3,000 levels": partial(chain, 1000),
    "a schema of 60,000 properties": partial(properties, 60_000),
    "a schema that fills the body": lambda: {"format": {"description": "x" * MOST}},
    "an image of 272 million pixels after 15 large ones": lambda: {
        "images": [image("P", "PNG", transparency=0, bits=1)] * 15 + [image("1", "PNG", (17000, 16000))]
    },
    "a WebP of 68 million pixels": images(1, "RGB", "WEBP", (8300, 8192), method=0),
    "17 images": images(17, "P", "PNG", transparency=0, bits=1),
    "a body of 129 MiB": lambda: {"prompt": "x" * (129 << 20)},
}


def limits(*, only: Sequence[str] = ()) -> Rows:
    """The largest and the worst requests, one at a time, against the demo model in 3 GB of memory.

    Those within the limits must be answered, and those past them refused at once. --only takes the cases with one of
    its words in their name.
    """
    with servers.ours("demo", max_memory=MAX_MEMORY) as server:

        def sample() -> dict:
            return {"resident": memory(server.process).resident, "health": server.health_seconds()}

        server.health_seconds()
        for name, make in (WITHIN | PAST).items():
            if only and not any(word in name for word in only):
                continue
            fields = {"prompt": "Hi", "stream": False, "options": {"num_predict": 4}} | make()
            route = "/api/chat" if "messages" in fields else "/api/generate"
            body = json.dumps(fields, separators=(",", ":")).encode()
            reply, samples = sample_during(partial(server.http.post, route, content=body), sample, 0.02)
            status = reply.status_code
            yield {
                "Request": name,
                "Status": equal(status, 200) if name in WITHIN else Check(status, "400 or 413", status in (400, 413)),
                "Seconds": at_most(reply.elapsed.total_seconds(), None if name in WITHIN else SECONDS),
                "Health, s": at_most(max(samples.field("health")), SECONDS),
                "Peak GB": max(samples.field("resident")) / 1e9,
                "After": memory(server.process).resident / 1e9,
            }


HI = {"role": "user", "content": "Hi"}
USUAL = {"model": MODEL_NAME, "stream": False, "options": {"num_predict": 2}}


def generate(**more: object) -> tuple[str, object]:
    return "/api/generate", USUAL | {"prompt": "Hi"} | more


def options(**more: object) -> tuple[str, object]:
    return generate(options=USUAL["options"] | more)


def chat(*messages: object, **more: object) -> tuple[str, object]:
    return "/api/chat", USUAL | {"messages": messages} | more


def complete(*messages: object, **more: object) -> tuple[str, object]:
    return "/v1/chat/completions", {"model": MODEL_NAME, "messages": messages, "max_tokens": 2} | more


ODD = {
    "names in capitals": ("/api/generate", {name.title(): value for name, value in generate()[1].items()}),
    "nested names in capitals": chat({"Role": "user", "CONTENT": "Hi"}),
    "a role in capitals": chat(HI | {"role": "USER"}),
    "format {}": generate(format={}),
    "format null": generate(format=None),
    "half a surrogate pair": generate(prompt="a\ud83d"),
    "mirostat, tfs_z, typical_p": options(mirostat=2, tfs_z=0.5, typical_p=0.7),
    "top_p 7": options(top_p=7),
    "top_p -1": options(top_p=-1),
    "min_p 2": options(min_p=2),
    "top_k 40.5": options(top_k=40.5),
    "an unknown option": options(colour="red"),
    "an unknown field": generate(colour="red"),
    "two messages of one role": chat(HI, HI),
    "[img] with no image": chat(HI | {"content": "[img]"}),
    "null content": chat(HI | {"content": None}),
    "no messages": chat(),
    "no prompt": generate(prompt=""),
    "a number for a prompt": generate(prompt=3),
    "numbers for images": generate(images=[137, 80]),
    "an image that is not base64": generate(images=["?"]),
    "a list for content": chat(HI | {"content": []}),
    "raw with a system message": generate(raw=True, system="Hm."),
    "a list for a body": ("/api/chat", []),
    "OpenAI: json_schema with no schema": complete(HI, response_format={"type": "json_schema", "json_schema": {}}),
    "OpenAI: no messages": complete(),
    "OpenAI: a part of no known type": complete(HI | {"content": [{"type": "smell"}]}),
    "temperature -1": options(temperature=-1),
    "an unknown role": chat(HI | {"role": "wizard"}),
    "an unknown format": generate(format="yaml"),
    "text for top_k": options(top_k="many"),
}
MEANT = {
    "temperature -1": "It is more likely a mistake than a wish for greedy answers.",
    "an unknown role": "Ollama's templates drop such a message in silence.",
    "an unknown format": "The fault is the client's, and Ollama says 500.",
    "text for top_k": "The fault is the client's, and Ollama says 500.",
}


def outline(http: httpx.Client, path: str, body: object) -> tuple[int, dict[str, str]]:
    reply = http.post(path, content=json.dumps(body))
    # Ollama leaves out a duration that is 0, has a fingerprint on OpenAI's route, and does not count cached tokens.
    apart = "duration", "fingerprint", "cached_count"
    fields = {name: value for name, value in reply.json().items() if not name.endswith(apart)}
    return reply.status_code, {name: type(value).__name__ for name, value in fields.items()}


def like_ollama(program: Path, model: Path) -> Rows:
    """The same odd requests to Ollama and to our server, which must give the same status and fields, or a reason."""
    with servers.ollama(program, model) as theirs, servers.ours(model, max_memory=MAX_MEMORY) as ours:
        for name, request in ODD.items():
            got, want = outline(ours.http, *request), outline(theirs.http, *request)
            reason = None if got == want else MEANT.get(name)
            difference = reason or sorted(got[1].items() ^ want[1].items()) or None
            alike = got == want if reason else equal(got == want, True)
            yield {"Request": name, "Ours": got[0], "Ollama": want[0], "Alike": alike, "Difference": difference}


if __name__ == "__main__":
    raise SystemExit(main(soak, limits, like_ollama))
