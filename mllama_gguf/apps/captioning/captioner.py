"""Captions batches of images with one pipeline. A local run and each of a cluster's workers use the same."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mllama_gguf.apps.captioning.banned_words import BannedWords
from mllama_gguf.apps.captioning.outcome import Outcome, cause
from mllama_gguf.apps.captioning.prompts import Template
from mllama_gguf.apps.warmup import warm_up
from mllama_gguf.engine.request import Request
from mllama_gguf.errors import InputError
from mllama_gguf.pipeline import MllamaPipeline, client_of
from mllama_gguf.processing.images import ImageLike
from mllama_gguf.processing.pages import split_page
from mllama_gguf.processing.prompt import Prompt

_DECODERS = 4  # Threads, each with one full-size image in memory.


@dataclass(frozen=True)
class Task:
    """All that a worker needs to know."""

    source: str
    loading: Mapping[str, Any]
    compile: bool
    folder: Path
    template: Template
    system: str | None
    template_variables: Mapping[str, Any] | None
    sampling: Mapping[str, Any]
    seed: int | None
    prefix: str
    one_line: bool
    suffix: str
    beginning: str  # The start of each answer, which the model continues.
    banned: Sequence[str]
    lora: str | None
    lora_scale: float
    keeps_cut_off: bool  # Whether an answer that reaches the limit of tokens is a caption, or a failure.


class Captioner:
    def __init__(self, task: Task) -> None:
        pipe = MllamaPipeline.from_single_file(task.source, **task.loading)
        if task.lora is not None:
            pipe.load_lora_weights(task.lora, scale=task.lora_scale)
        self._task, self._client = task, client_of(pipe.compile() if task.compile else pipe)
        self._banned = BannedWords(task.banned, self._client.prompter.tokenizer) if task.banned else None
        # What would fail for every image fails here, once.
        self._client.requests([self._prompt(task.template.text, Image.new("RGB", (1, 1)))], task.sampling)
        if task.compile:
            warm_up(self._client, images=True, batches=True)

    def caption(self, batches: Iterable[Sequence[str]]) -> Generator[list[Outcome], None, None]:
        """The next batch's images are decoded while the model works on this one."""
        ahead, decoders = deque[dict[str, Future[Prompt | Outcome]]](), ThreadPoolExecutor(_DECODERS)
        try:
            for names in batches:
                ahead.append({name: decoders.submit(self._prepare, name) for name in names})
                if len(ahead) > 1:
                    yield self._answer(ahead.popleft())
            yield from map(self._answer, ahead)
        finally:
            decoders.shutdown(cancel_futures=True)

    def _prompt(self, text: str, image: ImageLike) -> Prompt:
        task, messages = self._task, [{"role": "user", "content": text}]
        messages += [{"role": "assistant", "content": task.beginning}] * bool(task.beginning)
        how: dict[str, Any] = {"system": task.system, "chat_template_kwargs": task.template_variables}
        (prompt,) = self._client.prompts(
            None, image, messages=messages, continue_final_message=bool(task.beginning), **how
        )
        self._client.room_after(prompt)
        return prompt

    def _prepare(self, name: str) -> Prompt | Outcome:
        path = self._task.folder / split_page(name)[0]
        try:
            if path.exists() and not path.is_file():  # Reading a pipe would wait for ever.
                raise ValueError("It is not a regular file.")
            return self._prompt(self._task.template.filled(path), self._task.folder / name)
        except Exception as error:  # However a decoder fails, the other images go on.
            return Outcome(name, error=cause(error, path))

    def _answer(self, preparing: Mapping[str, Future[Prompt | Outcome]]) -> list[Outcome]:
        prepared = {name: future.result() for name, future in preparing.items()}
        outcomes = [each for each in prepared.values() if isinstance(each, Outcome)]
        if prompts := {name: each for name, each in prepared.items() if isinstance(each, Prompt)}:
            options = {"generator": list(map(self._generator, prompts)), **self._task.sampling}
            requests = self._client.requests(list(prompts.values()), options)
            for request in requests:  # So that the rounding does not depend on which batch came before.
                request.reuses_prefix = request.stays_cached = False
                if self._banned:
                    banning = self._banned.processor(request.answer, self._task.beginning)
                    request.params = replace(request.params, logits_processor=[banning])
            with closing(self._client.events(requests)) as events:
                for event in events:
                    if event.error and not isinstance(event.error, InputError | FloatingPointError):
                        raise event.error  # It is not this image's, and would fail the rest too.
            outcomes += map(self._outcome, prompts, requests)
        return outcomes

    def _outcome(self, name: str, request: Request) -> Outcome:
        text, reason = request.answer.text, request.answer.finish_reason
        if request.error:
            return Outcome(name, error=str(request.error))
        if request.guide and not _is_whole_json(text, reason):
            limit = "--max-new-tokens or --max-length" if reason == "length" else "--stop"
            return Outcome(name, error=f"Its JSON was cut off by {limit}.")
        if reason == "length" and not self._task.keeps_cut_off:
            is_full = request.answer.limit < request.params.max_new_tokens
            limit = "--max-length" if is_full else "--max-new-tokens"
            advice = f"Raise {limit}, or if the model repeats itself, --repetition-penalty."
            return Outcome(name, error=f"Its text was cut off after {request.answer.limit:,} tokens. {advice}")
        return Outcome(name, self._formatted(text), reason, empty=not text.strip())

    def _generator(self, name: str) -> torch.Generator | None:
        """An image samples the same whichever batch, worker or run it falls to."""
        if self._task.seed is None:
            return None
        digest = hashlib.sha256(b"%d " % self._task.seed + os.fsencode(name)).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8]))

    def _formatted(self, text: str) -> str:
        prefix, suffix, text = self._task.prefix, self._task.suffix, self._task.beginning + text
        text = " ".join(text.split()) if self._task.one_line else text.strip()
        text = prefix + text if not prefix or prefix[-1].isspace() else f"{prefix} {text}"
        return text + suffix if not suffix or suffix[0].isspace() or suffix[0] in ",.;:" else f"{text} {suffix}"


def _is_whole_json(text: str, finish_reason: str | None) -> bool:
    try:
        json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return False
    return finish_reason != "length" or not text[-1].isdigit()  # A number might have gone on.
