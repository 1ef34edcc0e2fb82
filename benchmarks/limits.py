"""The largest and the worst requests, against a server with 3 GB of memory.

    python benchmarks/limits.py [WORD ...]  # Only the cases with one of these in their name.

It exits with 1 unless each request within the limits is answered, each one past them is refused within two seconds, and
/health answers within two seconds throughout. It needs Linux.
"""

import base64
import io
import json
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import httpx
import psutil
from PIL import Image

CAP, SECONDS, SIDE = 3 * 10**9, 2, 16383
MOST = (128 << 20) - 1000  # Characters in a body.
HI = {"prompt": "Hi", "stream": False, "options": {"num_predict": 4}}


@cache
def image(mode: str, kind: str, size: tuple[int, int] = (SIDE, SIDE), **options: object) -> str:
    Image.new(mode, size).save(data := io.BytesIO(), kind, **options)
    return base64.b64encode(data.getvalue()).decode()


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


@contextmanager
def serving(source: str = "demo") -> Iterator[tuple[psutil.Popen, str]]:
    command = [sys.executable, "-m", "mllama_gguf", "serve", source, "--port", "0"]
    capped = partial(resource.setrlimit, resource.RLIMIT_DATA, (CAP, CAP))
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=capped) as server:
        try:
            url = server.stderr.readline().split()[-1]
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield server, url
        finally:
            server.terminate()


def measure(server: psutil.Popen, http: httpx.Client, more: dict) -> tuple[httpx.Response, float, float, int]:
    """The reply, its seconds, those of the slowest health check meanwhile, and the peak of resident memory."""
    body, slowest, peak = json.dumps(HI | more, separators=(",", ":")).encode(), 0.0, 0
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(http.post, "/api/chat" if "messages" in more else "/api/generate", content=body)
        while not asking.done():
            peak = max(peak, server.memory_info().rss)
            slowest = max(slowest, http.get("/health").elapsed.total_seconds())
            time.sleep(0.02)
    return asking.result(), asking.result().elapsed.total_seconds(), slowest, peak


def main(words: list[str]) -> int:
    missed = 0
    with serving() as (server, url), httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
        print(f"{'':52}status  seconds  health  peak, GB  after")
        for name, make in (WITHIN | PAST).items():
            if words and not any(word in name for word in words):
                continue
            reply, seconds, health, peak = measure(server, http, make())
            met = reply.status_code == 200 if name in WITHIN else reply.status_code in (400, 413) and seconds < SECONDS
            figures = f"{seconds:9.2f}{health:8.2f}{peak / 1e9:10.2f}{server.memory_info().rss / 1e9:7.2f}"
            missed += (miss := not met or health >= SECONDS)
            print(f"{name:52}{reply.status_code:6}{figures}" + f"  MISSED {reply.text:.200}" * miss, flush=True)
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
