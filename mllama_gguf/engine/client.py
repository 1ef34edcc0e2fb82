"""From tokenized prompts to requests, and from the engine's events to results."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from mllama_gguf.engine.answer import Answer
from mllama_gguf.engine.engine import Engine
from mllama_gguf.engine.grammar import guide_for
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.request import Call, Draft, Request, TokenEvent
from mllama_gguf.engine.results import MllamaPipelineOutput, Stats, Stream
from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.packing.offload import refuse_compiled_groups
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.processing.tools import Tools

MAX_BATCH = 256
_MAX_UNREAD = 4  # Tokens that other callers' steps may add to a stream that is not being read.


@dataclass(frozen=True)
class EngineClient:
    engine: Engine
    defaults: Mapping[str, Any]  # The keywords that were stored with the model.

    @property
    def max_length(self) -> int:
        return self.engine.max_length

    @property
    def draft(self) -> Draft:
        return self.engine.draft

    def requests(
        self,
        prompts: Sequence[Prompt],
        options: Mapping[str, Any],
        *,
        start: float | None = None,
        tools: Tools | None = None,
        **params: Any,
    ) -> list[Request]:
        """The requests of one call.

        `options` are the pipeline's keywords for the answers, and `params` any other fields of `SamplingParams`.
        `start` is when the work on the prompts began, by `time.perf_counter`.
        """
        start, rest, tokenizer = start or time.perf_counter(), dict(options), self.engine.tokenizer
        generator, schema = rest.pop("generator", None), rest.pop("json_schema", None)
        chosen = replace(self.params(rest), **params)
        generators = list(generator) if isinstance(generator, Sequence) else [generator] * len(prompts)
        if len(generators) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(generators)} generators.")
        if not all(isinstance(each, torch.Generator | None) for each in generators):
            raise TypeError(f"generator must be a torch.Generator or a list of them, got {generator!r}.")

        shares_draws = chosen.temperature > 0 and len(set(map(id, generators))) < len(prompts)
        shares_processors = bool(chosen.logits_processor) and len(prompts) > 1
        call, requests = Call(in_lockstep=shares_draws or shares_processors), list[Request]()
        guide = guide_for(schema, tools, tokenizer)
        for prompt, own_generator in zip(prompts, generators, strict=True):
            limit = min(chosen.max_new_tokens, self.room_after(prompt))
            answer = Answer(tokenizer, limit, chosen.stop, ignore_eos=chosen.ignore_eos, tools=tools)
            own_guide = guide.fork() if guide and requests else guide
            requests.append(Request(call, prompt, chosen, answer, own_generator, own_guide, has_tools=bool(tools)))
        call.first_token_seconds = time.perf_counter() - start
        return requests

    def params(self, options: Mapping[str, Any]) -> SamplingParams:
        params, count = SamplingParams.parse(self.defaults, options), len(self.engine.tokenizer.tokens)
        if not all(0 <= token < count for token in params.logit_bias):
            raise InputError(f"logit_bias has a token outside the vocabulary of {count}.")
        return params

    def room_after(self, prompt: Prompt) -> int:
        if (room := self.max_length - len(prompt.ids)) < 1:
            raise LimitError(
                f"The prompt has {len(prompt.ids)} tokens, which leaves no room for an answer within "
                f"max_length={self.max_length}. Shorten it, or load with a larger max_length."
            )
        return room

    def events(self, requests: list[Request], *, raising: bool = False) -> Generator[TokenEvent, None, None]:
        """Run one call's requests. Closing the generator aborts them, and with `raising`, so does the first error."""
        refuse_compiled_groups(self.engine.model)
        queue, unfinished = requests[0].call.events, len(requests)
        try:
            self.engine.add(requests)
            while unfinished:
                self.engine.run_until(queue.__len__)
                event = queue.popleft()
                if raising and event.error:
                    raise event.error
                unfinished -= bool(event.finish_reason or event.error)
                yield event
        finally:
            self.engine.abort(requests)
            queue.clear()

    def complete(
        self, requests: list[Request], on_token: Callable[[Request], object] | None = None
    ) -> MllamaPipelineOutput:
        """The first request that fails ends the call with its error."""
        with closing(self.events(requests, raising=True)) as events:
            for event in events:
                if on_token:
                    on_token(event.request)
        return result_of(requests)

    def stream(self, request: Request) -> Stream:
        def pieces() -> Generator[str, None, MllamaPipelineOutput]:
            with closing(self.events([request], raising=True)) as events:
                yield from (event.text for event in events if event.text)
            return result_of([request])

        request.call.max_unread = _MAX_UNREAD
        return Stream(pieces())


def result_of(requests: Sequence[Request]) -> MllamaPipelineOutput:
    call, answers = requests[0].call, [request.answer for request in requests]
    new_tokens = sum(len(answer.tokens) for answer in answers)
    per_second = 1 / call.decode_seconds if call.decode_seconds else 0.0
    return MllamaPipelineOutput(
        texts=[answer.text for answer in answers],
        sequences=[answer.tokens for answer in answers],
        finish_reasons=[answer.finish_reason for answer in answers if answer.finish_reason],
        stats=Stats(
            prompt_tokens=sum(len(request.prompt.ids) for request in requests),
            new_tokens=new_tokens,
            seconds_to_first_token=call.first_token_seconds,
            tokens_per_second=(new_tokens - len(answers)) * per_second,
            bytes_per_second=call.bytes_read * per_second,
            cached_tokens=sum(request.cached_tokens for request in requests),
            drafted_tokens=sum(request.drafted_tokens for request in requests),
            accepted_tokens=sum(request.accepted_tokens for request in requests),
        ),
        logprobs=None if requests[0].params.logprobs is None else [request.logprobs for request in requests],
        tool_calls=[answer.tool_calls for answer in answers] if requests[0].has_tools else None,
    )
