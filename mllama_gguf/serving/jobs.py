"""From what a client asks, in neither protocol's terms, to a batch that is ready for the model."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mllama_gguf.errors import LimitError
from mllama_gguf.generation.batch import Batch
from mllama_gguf.generation.sampling import seeded
from mllama_gguf.pipeline import MllamaPipeline
from mllama_gguf.processing import Prompt
from mllama_gguf.processing.prompt import image_spans
from mllama_gguf.processing.tiling import TiledImage
from mllama_gguf.serving.failures import Failure
from mllama_gguf.serving.images import Access
from mllama_gguf.serving.penalties import Penalties

_LONGEST_TOKEN = 128  # Characters, in Llama 3's vocabulary.
_STAND_IN = TiledImage(torch.empty(0, device="cpu"), 0)


class Image(NamedTuple):
    source: str


class Said(NamedTuple):
    role: str
    parts: Sequence[str | Image]


@dataclass(frozen=True)
class Question:
    messages: Sequence[Said]
    keywords: Mapping[str, Any]  # The pipeline's, and `seed`.
    penalties: Penalties
    raw: bool = False  # Then there is one message, whose text is the whole prompt.
    earlier: Sequence[int] = ()  # Tokens to put before the prompt.
    begun: str = ""  # The start of the answer.

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]


@dataclass(frozen=True)
class Preparer:
    pipe: MllamaPipeline
    max_images: int
    access: Access = field(default_factory=Access)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # The pipeline's keywords and `seed`, from the flags.

    def default(self, name: str, otherwise: Any) -> Any:
        return self.defaults.get(name, self.pipe.config.defaults.get(name, otherwise))

    def batch(self, question: Question) -> Batch:
        """With stand-ins for the images, so that what is wrong with the text is found before any is decoded."""
        start = time.perf_counter()
        prompt = self._prompt(question)
        try:
            self.pipe._room_after(prompt)
        except LimitError:
            raise self._too_long(f"{len(prompt.ids)} tokens") from None
        self._check_tokens(list(question.penalties.offsets), "logit_bias")

        # In both protocols an answer may fill the context.
        keywords = {**self.defaults, "max_new_tokens": self.default("max_new_tokens", self.pipe.config.max_length)}
        keywords |= question.keywords
        for name in "system", "chat_template_kwargs":
            keywords.pop(name, None)
        if (seed := keywords.pop("seed", None)) is not None:
            keywords["generator"] = seeded(seed)
        batch = self.pipe._batch_of([prompt], start, **keywords)
        batch.requests[0].biases += question.penalties.biases(prompt.ids)
        return batch

    def check_length(self, characters: int, tokens: int = 0) -> None:
        """What cannot fit is refused before the tokenizer spends minutes on it."""
        if characters > (room := self.pipe.config.max_length) * _LONGEST_TOKEN or tokens > room:
            raise self._too_long(f"more than {room} tokens")

    def _prompt(self, question: Question) -> Prompt:
        processor, name = self.pipe.processor, "chat_template_kwargs"
        variables = {**self.defaults.get(name, {}), **question.keywords.get(name, {})}
        text = [question.begun, *(part for _, parts in question.messages for part in parts if isinstance(part, str))]
        characters = sum(map(len, text)) + len(json.dumps(variables))
        self.check_length(characters, len(question.messages) + len(question.earlier))
        if (count := len(question.images)) > self.max_images:
            raise LimitError(f"The request has {count} images, and the limit is {self.max_images}.")
        images: list[Any] = [_STAND_IN] * count

        if question.raw:
            return processor._from_raw("".join(text), images)
        messages = [{"role": role, "content": list(map(_part, own))} for role, own in question.messages]
        prompt = processor._from_messages(messages, images, None, self.default("system", None), variables)
        tokenizer, ids = processor._tokenizer, prompt.ids
        if question.earlier:
            self._check_tokens(question.earlier, "context")
            earlier = [token for token in question.earlier if token != tokenizer.image_id]
            ids = earlier + ids[ids[0] == tokenizer.bos_id :]
        ids = ids + tokenizer.encode(question.begun)
        return replace(prompt, ids=ids, spans=image_spans(ids, tokenizer.image_id))

    def _check_tokens(self, tokens: Sequence[int], name: str) -> None:
        count = len(self.pipe.processor._tokenizer.tokens)
        if not all(0 <= token < count for token in tokens):
            raise Failure(400, f"{name} has a token outside the vocabulary of {count}.", param=name)

    def _too_long(self, length: str) -> Failure:
        message = f"The prompt has {length}, and the limit with its answer is {self.pipe.config.max_length}."
        return Failure(
            413, f"{message} Shorten it, or raise --max-length.", param="messages", code="context_length_exceeded"
        )


def _part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
