"""Ctrl-C at any moment leaves the pipeline working, in every thread."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.engine import interrupted_at

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In a finalizer it is lost.

LETTERS = {"raw": True, "temperature": 0, "max_new_tokens": 2, "logit_bias": dict.fromkeys(range(64, 90), 50)}


def moments(work, file):
    """Interrupt the `work` at each moment in one of the engine's files, and yield while the error is still alive."""
    for moment in itertools.count():
        try:
            with interrupted_at(moment, str(Path("mllama_gguf", "engine", file))) as struck:
                work()
        except KeyboardInterrupt:
            yield
        else:
            if not struck:
                assert moment > 5
                return
            yield


@pytest.fixture(scope="module")
def pipe(load):
    pipe = load(draft=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("file", ["step_lock.py", "engine.py"])
def test_the_next_call_works_from_any_thread(pipe, file):
    def ask():
        return pipe("Hi", **LETTERS | {"max_new_tokens": 1}).texts

    want = ask()
    with ThreadPoolExecutor(1) as other:
        for _ in moments(ask, file):
            assert torch.is_grad_enabled()
            assert other.submit(ask).result(timeout=60) == want
    assert ask() == want


def test_a_reset_that_is_cut_short_spoils_no_stream(pipe):
    want = pipe("Hi", **LETTERS).texts[0]
    first = next(stream := pipe.stream("Hi", **LETTERS))
    for _ in moments(pipe.reset, ""):
        assert first + "".join(stream) == want
        first = next(stream := pipe.stream("Hi", **LETTERS))


@pytest.mark.parametrize("file", ["answer.py", "worker.py"])
def test_another_callers_stream_is_whole_or_ends_with_an_error(pipe, file):
    def step():
        with pipe._engine.step_lock.exclusive():
            pipe._engine.step()

    want, failures = pipe("Hi", **LETTERS).texts[0], []
    first = next(stream := pipe.stream("Hi", **LETTERS))
    for _ in moments(step, file):
        try:
            assert first + "".join(stream) == want
        except RuntimeError as error:
            failures.append(str(error))
        first = next(stream := pipe.stream("Hi", **LETTERS))
    assert all("was interrupted" in each for each in failures)
