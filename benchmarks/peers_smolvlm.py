"""Time SmolVLM-256M's first token through `load_model`, through dense transformers and through llama.cpp.

    python benchmarks/peers_smolvlm.py MODEL.gguf MMPROJ.gguf PHOTOGRAPH [--llama-server PROGRAM]

The files are in ggml-org/SmolVLM-256M-Instruct-GGUF, and transformers gets the original checkpoint. Build llama.cpp on
the same machine. A time runs from the photograph's file to the token, with nothing cached from an earlier request.
"""

import base64
import mimetypes
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gguf
import torch
import transformers

import servers
from harness import Rows, Stopwatch, alternate, at_least, main
from mllama_gguf import load_model

REPOSITORY, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
US, DENSE, LLAMA_CPP = "load_model", "transformers", "llama.cpp"
TARGETS = {DENSE: 2, LLAMA_CPP: 3}
TILE = 512
LONGEST_EDGES = {"one-tile": TILE, "default": 4 * TILE}
CHAT = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


def chat(image: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def ask(model: Any, processor: Any, photograph: Path, edge: int) -> dict[str, Any]:
    watch, messages = Stopwatch(), chat({"type": "image", "path": str(photograph)})
    inputs = processor.apply_chat_template(messages, processor_kwargs={"size": {"longest_edge": edge}}, **CHAT)
    token = processor.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])
    return {"seconds": watch.elapsed(), "prompt": inputs.input_ids.shape[1], "token": token}


def ask_llama_cpp(server: servers.Server, photograph: Path) -> dict[str, Any]:
    watch = Stopwatch()
    url = f"data:{mimetypes.guess_type(photograph)[0]};base64,{base64.b64encode(photograph.read_bytes()).decode()}"
    messages = chat({"type": "image_url", "image_url": {"url": url}})
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1, temperature=0, cache_prompt=False)
    token = reply["choices"][0]["message"]["content"]
    return {"seconds": watch.elapsed(), "prompt": reply["usage"]["prompt_tokens"], "token": token}


def with_longest_edge(projector: Path, edge: int, folder: str) -> Path:
    """A copy, since llama.cpp has no flag for it. It would encode a lone tile twice, but for an edge of 0."""
    copy = Path(shutil.copyfile(projector, Path(folder, projector.name)))
    field = gguf.GGUFReader(copy, "r+").fields["clip.vision.preproc_image_size"]
    field.parts[field.data[0]][0] = edge if edge > TILE else 0
    return copy


def first_token(
    model: Path,
    projector: Path,
    photograph: Path,
    *,
    llama_server: Path | None = None,
    tilings: Sequence[Literal["one-tile", "default"]] = tuple(LONGEST_EDGES),
    dense_dtype: Literal["float32", "bfloat16"] = "float32",
    rounds: int = 3,
) -> Rows:
    dense = transformers.AutoModelForImageTextToText.from_pretrained(REPOSITORY, dtype=getattr(torch, dense_dtype))
    loaded = {
        US: load_model(model, projector=projector, device="cpu"),
        DENSE: (dense, transformers.AutoProcessor.from_pretrained(REPOSITORY)),
    }
    for pair in loaded.values():
        ask(*pair, photograph, TILE)
    for tiling in tilings:
        sides = {who: partial(ask, *pair, photograph, LONGEST_EDGES[tiling]) for who, pair in loaded.items()}
        with ExitStack() as stack:
            if llama_server:
                own = with_longest_edge(
                    projector, LONGEST_EDGES[tiling], stack.enter_context(tempfile.TemporaryDirectory())
                )
                flags = "--mmproj", own, "-c", 2048, "--cache-ram", 0, "--offline"
                server = stack.enter_context(servers.llama_server(llama_server, model, torch.get_num_threads(), *flags))
                sides[LLAMA_CPP] = partial(ask_llama_cpp, server, photograph)
            runs = alternate(sides, rounds, pause=0.2)
        for who, own in runs.items():
            yield {
                "Tiling": tiling,
                "": who,
                "Prompt's tokens": own[0]["prompt"],
                "First token": repr(own[0]["token"]),
                "Seconds": own.field("seconds"),
                "Over ours": at_least(own.field("seconds") / runs[US].field("seconds"), TARGETS.get(who)),
            }


if __name__ == "__main__":
    raise SystemExit(main(first_token))
