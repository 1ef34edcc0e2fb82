"""The server under 32 clients at once: whether each gets its solo answer, and whether memory stays flat.

    python benchmarks/serving.py [SOURCE] [--rounds 12]

Of every eight requests one leaves mid-stream and one is bad. The default model is random, so any mix-up changes its
answer. It exits with 1 if an answer differs, or if memory grows by more than 2% after the second round.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import ollama
import openai
import psutil
from PIL import Image

CLIENTS, CASES, TOKENS = 32, 96, 16


def noise(seed: int) -> bytes:
    rng, data = random.Random(seed), io.BytesIO()
    size = rng.randint(30, 900), rng.randint(30, 900)
    Image.frombytes("RGB", size, rng.randbytes(size[0] * size[1] * 3)).save(data, "JPEG")
    return data.getvalue()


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
        urls = (f"data:image/jpeg;base64,{base64.b64encode(data).decode()}" for data in self.images[case])
        content = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": prompt},
        ]
        leaves, messages = case % 8 == 2, [{"role": "user", "content": content}]
        sampling["max_tokens"] = 4000 if leaves else TOKENS
        with self.openai.chat.completions.create(model="m", messages=messages, stream=True, **sampling) as stream:
            chunks = itertools.islice(stream, 3 if leaves else None)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default=str(Path(__file__).parent.parent / "tests/data/tiny-q4_k_m.gguf"))
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    command = [sys.executable, "-m", "mllama_gguf", "serve", args.source, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            threading.Thread(target=server.stderr.read, daemon=True).start()
            clients, health = Clients(url), httpx.Client(base_url=url, trust_env=False)
            solo, wrong, resident, waits = list(map(clients.ask, range(CASES))), 0, [], []
            for number in range(args.rounds):
                order = random.Random(number).sample(range(CASES), CASES)
                asked = {case: pool.submit(clients.ask, case) for case in order}
                while not all(future.done() for future in asked.values()):
                    waits.append(health.get("/health").elapsed.total_seconds())
                    time.sleep(0.1)
                wrong += sum(future.result() != solo[case] for case, future in asked.items())
                resident.append(server.memory_info().rss / 1e6)
        finally:
            server.terminate()
    print(
        f"{args.rounds * CASES} requests, {wrong} unlike their solo answer. MB after each round:", *map(round, resident)
    )
    print(f"Health: {statistics.median(waits) * 1e3:.0f} ms in the median, {max(waits) * 1e3:.0f} ms at worst")
    return int(wrong > 0 or resident[-1] > 1.02 * resident[1])


if __name__ == "__main__":
    raise SystemExit(main())
