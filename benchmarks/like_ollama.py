"""Send the same odd requests to Ollama and to our server, both with the same model, and compare status and shape.

    python benchmarks/like_ollama.py PROGRAM smollm2.gguf  # Ollama 0.20.7, which cannot load the demo model.

It exits with 1 if they differ on a request for which no reason is listed here.
"""

import json
import sys
import tempfile
from pathlib import Path

import httpx

from limits import serving
from rivals import ollama

HI = {"role": "user", "content": "Hi"}
USUAL = {"model": ollama.NAME, "stream": False, "options": {"num_predict": 2}}


def generate(**more: object) -> tuple[str, object]:
    return "/api/generate", USUAL | {"prompt": "Hi"} | more


def options(**more: object) -> tuple[str, object]:
    return generate(options=USUAL["options"] | more)


def chat(*messages: object, **more: object) -> tuple[str, object]:
    return "/api/chat", USUAL | {"messages": messages} | more


def complete(*messages: object, **more: object) -> tuple[str, object]:
    return "/v1/chat/completions", {"model": ollama.NAME, "messages": messages, "max_tokens": 2} | more


REQUESTS = {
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
    # Ollama leaves out a duration that is 0, and has a fingerprint on OpenAI's route.
    fields = {name: value for name, value in reply.json().items() if not name.endswith(("duration", "fingerprint"))}
    return reply.status_code, {name: type(value).__name__ for name, value in fields.items()}


def main(program: Path, model: Path) -> int:
    unexplained = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        ollama.serve(program, model, Path(folder), threads=1) as peer,
        serving(str(model)) as (_, url),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as ours,
        httpx.Client(base_url=f"http://{peer.host}", trust_env=False, timeout=120) as theirs,
    ):
        for name, request in REQUESTS.items():
            got, want = outline(ours, *request), outline(theirs, *request)
            unexplained += got != want and name not in MEANT
            verdict = "alike" if got == want else MEANT.get(name, f"DIFFERENT: {got[1]}, where Ollama has {want[1]}")
            print(f"{name:38}{got[0]:5}{want[0]:5}  {verdict}", flush=True)
    return int(bool(unexplained))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    raise SystemExit(main(*map(Path, sys.argv[1:])))
