"""Answers a batch of prompts, one token at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mllama_gguf.generation.answer import Answer
from mllama_gguf.generation.context import Context
from mllama_gguf.generation.results import MllamaPipelineOutput, Stats
from mllama_gguf.generation.sampling import Sampler, fetch
from mllama_gguf.model import ImageMemory, MllamaModel
from mllama_gguf.model.compiling import room_for_variants
from mllama_gguf.processing import Prompt
from mllama_gguf.processing.tiling import TiledImage

Bias = Callable[[Tensor, list[int]], Tensor]  # From the logits and the answer's tokens so far to other logits.


@dataclass
class Request:
    prompt: Prompt
    answer: Answer
    generator: torch.Generator | None
    biases: list[Bias] = field(default_factory=list)

    def draw(self, logits: Tensor, sampler: Sampler) -> Tensor:
        for bias in self.biases:
            logits = bias(logits, self.answer.tokens)
        return sampler(logits, self.prompt.ids + self.answer.tokens, self.generator)


class Batch:
    def __init__(self, model: MllamaModel, requests: list[Request], sampler: Sampler, preparation: float) -> None:
        """`preparation` is the seconds that went into the prompts, which count towards the first token."""
        self.model, self.requests, self._sampler = model, requests, sampler
        self._active = list(requests)  # The unfinished ones, in the order of the context's first rows.
        self._images: ImageMemory | None = None
        self._step_bytes = 0
        self._first_token_seconds, self._decode_seconds, self._bytes_read = preparation, 0.0, 0

    def set_images(self, images: list[TiledImage], seconds: float) -> None:
        """For the first request, whose prompt was made with stand-ins. `seconds` went into preparing them."""
        self.requests[0].prompt = replace(self.requests[0].prompt, images=images)
        self._first_token_seconds += seconds

    @property
    def done(self) -> bool:
        return not self._active

    @torch.no_grad()
    def step(self, context: Context) -> str:
        """Add a token to each unfinished answer, and return the new text of the first."""
        start, first = time.perf_counter(), not self._active[0].answer.tokens
        # The pipeline makes room around a compiled model when it is assigned, but a copy of that model loses it.
        with room_for_variants(), torch.autocast(context.device.type, enabled=False):
            if first:
                length = max(len(request.prompt.ids) + request.answer.limit for request in self._active)
                logits = context.prefill(self.model, [request.prompt for request in self._active], length)
            else:
                logits = context.decode(self.model, [r.answer.tokens[-1] for r in self._active], self._images)
                self._bytes_read += self._step_bytes
            draws = [request.draw(row, self._sampler) for request, row in zip(self._active, logits, strict=True)]
            pieces = [request.answer.add(token) for request, token in zip(self._active, fetch(draws), strict=True)]
            if first or any(request.answer.finish_reason for request in self._active):
                self._regroup(context)
        if first:
            self._first_token_seconds += time.perf_counter() - start
        else:
            self._decode_seconds += time.perf_counter() - start
        return pieces[0]

    def free(self) -> None:
        self._images = None

    def _regroup(self, context: Context) -> None:
        """Take finished rows out of the batch, and lay out the images of the rest."""
        for row in reversed(range(len(self._active))):
            if self._active[row].answer.finish_reason:
                context.swap(row, len(self._active) - 1)
                self._active[row] = self._active[-1]
                self._active.pop()
        self.free()  # Before its successor is built.
        # Every token of an answer sees what its first one sees.
        rows = [(r.prompt, range(len(r.prompt.ids), len(r.prompt.ids) + 1)) for r in self._active]
        self._images = context.images.memory(self.model, rows, context.space)
        weights = self.model._weights_of_a_step(with_images=self._images is not None)
        self._step_bytes = sum(weight.nbytes for weight in weights)

    def result(self) -> MllamaPipelineOutput:
        answers = [request.answer for request in self.requests]
        new_tokens = sum(len(answer.tokens) for answer in answers)
        per_second = 1 / self._decode_seconds if self._decode_seconds else 0.0
        return MllamaPipelineOutput(
            texts=[answer.text for answer in answers],
            sequences=[answer.tokens for answer in answers],
            finish_reasons=[answer.finish_reason for answer in answers if answer.finish_reason],
            stats=Stats(
                prompt_tokens=sum(len(request.prompt.ids) for request in self.requests),
                new_tokens=new_tokens,
                seconds_to_first_token=self._first_token_seconds,
                tokens_per_second=(new_tokens - len(answers)) * per_second,
                bytes_per_second=self._bytes_read * per_second,
            ),
        )
