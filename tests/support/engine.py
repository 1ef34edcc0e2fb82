"""Drives a pipeline's engine one step at a time."""

from dataclasses import replace
from unittest import mock

import torch

from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.pipeline import client_of


def budgets(**changes):
    """A patch under which new caches get these fields of `Budgets`."""
    return mock.patch.object(Budgets, "of", lambda *args, of=Budgets.of: replace(of(*args), **changes))


def request(pipe, text, images=None, seed=0, **options):
    """One call's request, with a raw prompt. Its `seen` gathers the logits of its steps."""
    seen = []
    processors = [lambda _, scores: seen.append(scores[0]) or scores, *options.pop("logits_processor", [])]
    options = {"raw": True, "temperature": 1.0, "max_new_tokens": 6, "logits_processor": processors} | options
    (made,) = client_of(pipe).prepare(text, images, options | {"generator": torch.Generator().manual_seed(seed)})
    made.seen = seen
    return made


def start(pipe, *args, **options):
    pipe._engine.add([made := request(pipe, *args, **options)])
    return made


def step(pipe, count=1):
    with pipe._engine.step_lock.exclusive():
        for _ in range(count):
            pipe._engine.step()


def finish(pipe, *requests):
    pipe._engine.run_until(lambda: all(each.done for each in requests))
    return [each.answer.tokens for each in requests]


def solo(pipe, *args, **options):
    pipe.reset()
    finish(pipe, made := start(pipe, *args, **options))
    pipe.reset()
    return made
