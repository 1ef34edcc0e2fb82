"""Helpers that the tests share."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

# For tiles of 56 pixels: a (width, height) that gives each (rows, columns).
SIZES = {
    (1, 1): (40, 50),
    (1, 2): (100, 50),
    (1, 3): (160, 40),
    (1, 4): (300, 50),
    (2, 1): (30, 90),
    (2, 2): (200, 150),
    (3, 1): (50, 150),
    (4, 1): (40, 220),
}


def noise(size, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def noise_for(rows, columns, seed=0):
    return noise(SIZES[rows, columns], seed)


def relative_error(got, want):
    assert got.shape == want.shape
    return float((got.double() - want.double()).norm() / want.double().norm())


class Operators(TorchDispatchMode):
    """Gives a count of the calls of this package's operators, by name. Those within another are not seen."""

    def __enter__(self):
        super().__enter__().called = Counter()
        return self.called

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mllama_gguf":
            self.called[operator.name().partition("::")[2]] += 1
        return operator(*args, **kwargs or {})


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def logits(pipe):
    return pipe.model(**pipe.processor(text="<|image|>Hello", images=noise_for(1, 2))).logits


def logits_of_each_step(pipe, prompt, image, **options):
    """`[4, prompts, vocabulary]`, with the tokens fixed so that a near tie cannot send two runs different ways."""
    steps = []

    def record(input_ids, scores):
        steps.append(scores[0])
        return only(input_ids.shape[1] % 200, scores)

    pipe(prompt, image, max_new_tokens=4, temperature=0, logits_processor=[record], **options)
    return torch.stack(steps).unflatten(0, (4, -1))


def only(token, scores):
    return torch.where(torch.arange(scores.shape[1], device=scores.device) == token, scores, -torch.inf)
