"""Drives a pipeline's engine one step at a time."""

import itertools
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.internals import network_of
from mllama_gguf.pipeline import client_of


def budgets(**changes):
    """A patch under which new caches get these fields of `Budgets`."""
    return mock.patch.object(Budgets, "of", lambda *args, of=Budgets.of: replace(of(*args), **changes))


@contextmanager
def work_of(pipe, then=lambda calls: None):
    """What the model is given: "image" for each one encoded, or a number of tokens. A hook would turn caching off."""
    calls, real_run, real_encode = [], ModelRunner.run, ModelRunner.encode

    def record(runner, work):
        if runner.network is network_of(pipe.model):
            calls.append(work)
            then(calls)

    def run(runner, rows, *pools):
        record(runner, sum(len(set(row.positions)) for row in rows))  # A prefill of one token has it twice.
        return real_run(runner, rows, *pools)

    def encode(runner, image):
        if image.encoding is None:
            record(runner, "image")
        return real_encode(runner, image)

    with mock.patch.multiple(ModelRunner, run=run, encode=encode):
        yield calls


def request(pipe, text, images=None, seed=0, salt=None, **options):
    """One call's request, with a raw prompt. Its `seen` gathers the logits of its steps."""
    seen = []
    processors = [lambda _, scores: seen.append(scores[0]) or scores, *options.pop("logits_processor", [])]
    options = {"raw": True, "temperature": 1.0, "max_new_tokens": 6, "logits_processor": processors} | options
    (made,) = client_of(pipe).prepare(text, images, options | {"generator": torch.Generator().manual_seed(seed)})
    made.seen, made.params = seen, replace(made.params, cache_salt=salt)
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


@contextmanager
def interrupted_at(moment, within="mllama_gguf"):
    """Ctrl-C at one of the places where Python looks for signals: on entering a function, or after a call into C.

    It counts those in files whose paths have `within`, and the functions that those call. It gives a list that
    is empty until it strikes, since Python swallows an interrupt in a finalizer.
    """
    moments, struck = itertools.count(), []

    def look(frame, event, _):
        places = {"call": (frame, frame.f_back), "c_return": (frame,)}.get(event, ())
        if any(each and within in each.f_code.co_filename for each in places) and next(moments) == moment:
            struck.append(moment)
            raise KeyboardInterrupt

    sys.setprofile(look)
    try:
        yield struck
    finally:
        sys.setprofile(None)
