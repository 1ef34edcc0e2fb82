"""Reads an export as its user would."""

import json

import numpy as np
import torch

from mllama_gguf.export import manifest
from mllama_gguf.export.driver import Sizes, drive
from mllama_gguf.export.targets import target_named
from mllama_gguf.pipeline import client_of
from support import noise_for

PROMPTS, IMAGES = ["What is in this image here?", "Hi"], [noise_for(1, 2), None]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def sample(folder, program, part):
    files = manifest_of(folder)["programs"][program]["samples"][0][part]
    return {name: torch.from_numpy(np.load(folder / file["npy"])) for name, file in files.items()}


def steps_of(folder, pipe, prompts, images):
    written = manifest.read(folder)
    call = target_named(written["target"]).load(folder, written)
    return drive(call, pipe.model, Sizes(**written["sizes"]), client_of(pipe).prompts(prompts, images))


def greedy_tokens(folder, pipe, prompts, images, count):
    """Each answer's tokens, with every one chosen from the export's own logits."""
    written, steps = manifest.read(folder), steps_of(folder, pipe, prompts, images)
    tokens = [next(steps).argmax(-1).tolist()]
    while len(tokens) < count:
        tokens.append(steps.send(tokens[-1]).argmax(-1).tolist())
    answers = [list(row) for row in zip(*tokens, strict=True)]
    ends = [next((i + 1 for i, token in enumerate(row) if token in written["stop_ids"]), count) for row in answers]
    return [row[:end] for row, end in zip(answers, ends, strict=True)]


def assert_generates_as_eager(folder, pipe):
    """On the prompts of its samples, and on others of other lengths and tile counts."""
    others = ["Hello", "And what about this one, then?"], [noise_for(1, 1), noise_for(2, 2)]
    for prompts, images in (PROMPTS, IMAGES), others:
        want = pipe(prompts, images, temperature=0, max_new_tokens=6).sequences
        assert greedy_tokens(folder, pipe, prompts, images, 6) == want
