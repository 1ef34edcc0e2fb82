"""Generates from exported programs with torch alone: neither mllama_gguf nor any other package is imported.

mllama-gguf export demo OUT --kernels torch --prompt "What is in this image?" --image examples/red-circle.png
python examples/run_export.py OUT
"""

import json
import math
import statistics
import sys
import time
from pathlib import Path

import torch
import torch._inductor

folder = Path(sys.argv[1])
manifest = json.loads((folder / "manifest.json").read_bytes())
entries = manifest["programs"]


def load(path):
    return (
        torch._inductor.aoti_load_package(str(path))
        if manifest["target"] == "aoti"
        else torch.export.load(path).module()
    )


def read_weights(path):
    """What `safetensors.torch.load_file` does: the file is a length, a JSON header and the bytes."""
    data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    start = 8 + int(data[:8].view(torch.int64))
    types = {"U8": torch.uint8, "F32": torch.float32}
    return {
        name: data[start:][slice(*entry["data_offsets"])].view(types[entry["dtype"]]).view(entry["shape"])
        for name, entry in json.loads(bytes(data[8:start].tolist())).items()
    }


def read_inputs(program, sample):
    """Here you would put your own tokens and pixels."""
    files = {each["name"]: sample["inputs"][each["name"]] for each in entries[program]["inputs"]}
    return {name: read_tensor(**file) for name, file in files.items()}


def read_tensor(bin, shape, dtype, **_):
    return torch.from_file(str(folder / bin), False, math.prod(shape), dtype=getattr(torch, dtype)).view(shape)


def run(program, inputs):
    entry, tensors = entries[program], inputs | state | weights
    names = [each["name"] for each in entry["inputs"]] + entry["state"] + entry["weights"]
    outputs = programs[program](*(tensors[name] for name in names))
    return {each["name"]: output for each, output in zip(entry["outputs"], outputs, strict=True)}


def text_of(tokens):
    """The vocabulary spells each byte as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    spelling = {token: text for text, token in vocabulary.items()}
    return bytes(byte_of.get(c, 32) for token in tokens for c in spelling.get(token, "")).decode(errors="replace")


programs = {name: load(folder / entry["file"]) for name, entry in entries.items()}
weights = read_weights(folder / "weights.safetensors")
state = {name: torch.zeros(x["shape"], dtype=getattr(torch, x["dtype"])) for name, x in manifest["state"].items()}

for sample in entries["encode"]["samples"] if "encode" in entries else []:
    for name, part in run("encode", read_inputs("encode", sample)).items():
        for place in sample["places"]:
            state[name][place["row"], :, place["start"] :][:, : part.shape[2]] = part[0]

prompts = read_inputs("prefill", entries["prefill"]["samples"][0])
step = read_inputs("decode", entries["decode"]["samples"][0])
logits, answers = run("prefill", prompts)["logits"], [[] for _ in prompts["lengths"]]
running, seconds = set(range(len(answers))), []
for count in range(min(32, manifest["sizes"]["max_length"] - int(prompts["lengths"].max()))):
    tokens = logits.argmax(-1)
    running -= {row for row in running if int(tokens[row]) in manifest["stop_ids"]}
    if not running:
        break
    for row in running:
        answers[row].append(int(tokens[row]))
    step |= {"input_ids": tokens[:, None], "positions": prompts["lengths"][:, None] + count}
    start = time.perf_counter()
    logits = run("decode", step)["logits"]
    seconds.append(time.perf_counter() - start)

for answer in answers:
    print(text_of(answer))
if seconds:
    print(f"Decoding: a median of {statistics.median_low(seconds):.3f} s a step, of {len(seconds)}", file=sys.stderr)
