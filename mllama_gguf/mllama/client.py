"""From a caller's arguments to requests, and from the engine's events to results."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from mllama_gguf import internals
from mllama_gguf.engine.answer import Answer
from mllama_gguf.engine.engine import Engine
from mllama_gguf.engine.grammar import guide_for
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.request import Call, Draft, Request, Target, TokenEvent
from mllama_gguf.engine.results import MllamaPipelineOutput, Stats, Stream
from mllama_gguf.errors import InputError, LimitError, warn_once
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.processor import prompter_of
from mllama_gguf.mllama.prompter import Prompter, image_list, images_per_prompt
from mllama_gguf.packing.offload import drop_cpu_index, refuse_compiled_groups
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.processing.tools import Tools

MAX_BATCH = 256
_MAX_UNREAD = 4  # Tokens that other callers' steps may add to a stream that is not being read.
_OF_PROMPTS = "messages", "system", "raw", "chat_template_kwargs", "continue_final_message"


def pop_tools(options: dict[str, Any], *, continuing: bool) -> Tools | None:
    """Takes `tools` and `tool_choice` out of the pipeline's keywords."""
    tools = Tools.parse(options.pop("tools", None), options.pop("tool_choice", None))
    if continuing and (options.get("json_schema") is not None or (tools and tools.required)):
        raise InputError(
            "An answer that follows a JSON schema, or must call a tool, cannot continue the final message."
        )
    return tools


@dataclass(frozen=True)
class Client:
    pipe: Any  # An `MllamaPipeline`, whose components and settings are read as they stand at each call.
    engine: Engine
    draft: Draft

    @property
    def network(self) -> Mllama:
        return internals.network_of(self.pipe.model)

    @property
    def prompter(self) -> Prompter:
        return prompter_of(self.pipe.processor)

    @property
    def max_length(self) -> int:
        return self.pipe.config.max_length

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self.pipe.config.defaults

    def target(self) -> Target:
        if (device := internals.execution_device(self.pipe)) == torch.device("cpu:0"):
            drop_cpu_index(self.pipe.model)
            device = torch.device("cpu")
        model = self.pipe.model
        if internals.uncompiled(model) is not model and getattr(model, "is_spread_by_default", False):
            warn_once("The model is offloaded, so it does not run compiled whole. pipe.compile() compiles its layers.")
            model = self.network
        return Target(model, device, self.max_length, self.draft)

    def prepare(self, prompt: Any, image: Any, options: Mapping[str, Any]) -> list[Request]:
        """From the arguments of calling the pipeline. Whatever is wrong with them is raised here."""
        start, rest = time.perf_counter(), dict(options)
        tools = pop_tools(rest, continuing=bool(rest.get("continue_final_message")))
        of_prompts = {name: rest.pop(name) for name in _OF_PROMPTS if name in rest}
        return self.requests(self.prompts(prompt, image, **of_prompts, tools=tools), rest, start=start, tools=tools)

    def prompts(
        self,
        prompt: Any,
        image: Any,
        *,
        messages: Any = None,
        system: str | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        tools: Tools | None = None,
    ) -> list[Prompt]:
        if (prompt is None) == (messages is None):
            raise ValueError("Give either a prompt or messages.")
        if raw and (messages is not None or system is not None or chat_template_kwargs or tools):
            raise ValueError("raw=True takes only a prompt, without messages, system, tools or chat_template_kwargs.")
        if continue_final_message and messages is None:
            raise ValueError("continue_final_message needs messages, the last of them the assistant's.")

        given = prompt if messages is None else messages
        if isinstance(given, list | tuple) and (messages is None or (given and isinstance(given[0], list | tuple))):
            if not 0 < len(given) <= MAX_BATCH:
                raise ValueError(f"A batch has 1 to {MAX_BATCH} prompts, got {len(given)}.")
            if not isinstance(image, list | tuple | None):  # They share it, so it is opened once.
                image = self.prompter.tiled(image)
            entries = list(zip(given, images_per_prompt(image, len(given)), strict=True))
        else:
            entries = [(given, image_list(image))]

        if messages is None:
            if wrong := [type(text).__name__ for text, _ in entries if not isinstance(text, str)]:
                raise TypeError(f"A prompt is a string, got {wrong[0]}. A conversation goes in messages=.")
            if raw:
                return [self.prompter.from_raw(text, images) for text, images in entries]
            entries = [([{"role": "user", "content": text}], images) for text, images in entries]
        how = system, self.defaults.get("system"), chat_template_kwargs, continue_final_message, tools
        return [self.prompter.from_messages(chat, images, *how) for chat, images in entries]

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
        start, rest, tokenizer = start or time.perf_counter(), dict(options), self.prompter.tokenizer
        generator, schema = rest.pop("generator", None), rest.pop("json_schema", None)
        chosen = replace(self.params(rest), **params)
        generators = list(generator) if isinstance(generator, Sequence) else [generator] * len(prompts)
        if len(generators) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(generators)} generators.")
        if not all(isinstance(each, torch.Generator | None) for each in generators):
            raise TypeError(f"generator must be a torch.Generator or a list of them, got {generator!r}.")

        shares_draws = chosen.temperature > 0 and len(set(map(id, generators))) < len(prompts)
        shares_processors = bool(chosen.logits_processor) and len(prompts) > 1
        call, requests = Call(self.target, in_lockstep=shares_draws or shares_processors), list[Request]()
        guide = guide_for(schema, tools, tokenizer)
        for prompt, own_generator in zip(prompts, generators, strict=True):
            limit = min(chosen.max_new_tokens, self.room_after(prompt))
            answer = Answer(tokenizer, limit, chosen.stop, ignore_eos=chosen.ignore_eos, tools=tools)
            own_guide = guide.fork() if guide and requests else guide
            requests.append(Request(call, prompt, chosen, answer, own_generator, own_guide, has_tools=bool(tools)))
        call.first_token_seconds = time.perf_counter() - start
        return requests

    def params(self, options: Mapping[str, Any]) -> SamplingParams:
        params, count = SamplingParams.parse(self.defaults, options), len(self.prompter.tokenizer.tokens)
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

    def events(self, requests: list[Request]) -> Generator[TokenEvent, None, None]:
        """Run one call's requests. Closing the generator aborts them."""
        refuse_compiled_groups(self.pipe.model)
        queue, unfinished = requests[0].call.events, len(requests)
        try:
            self.engine.add(requests)
            while unfinished:
                self.engine.run_until(queue.__len__)
                event = queue.popleft()
                unfinished -= bool(event.finish_reason or event.error)
                yield event
        finally:
            self.engine.abort(requests, when_idle=self._offload)
            queue.clear()

    def complete(
        self, requests: list[Request], on_token: Callable[[Request], object] | None = None
    ) -> MllamaPipelineOutput:
        """The first request that fails ends the call with its error."""
        with closing(self.events(requests)) as events:
            for event in events:
                if event.error:
                    raise event.error
                if on_token:
                    on_token(event.request)
        return result_of(requests)

    def stream(self, request: Request) -> Stream:
        def pieces() -> Generator[str, None, MllamaPipelineOutput]:
            with closing(self.events([request])) as events:
                for event in events:
                    if event.error:
                        raise event.error
                    if event.text:
                        yield event.text
            return result_of([request])

        request.call.max_unread = _MAX_UNREAD
        return Stream(pieces())

    def _offload(self) -> None:
        # Not `maybe_free_model_hooks`, which moves the whole pipeline and so would drop the caches.
        for hook in internals.model_offload_hooks(self.pipe):
            hook.offload()
            torch.cuda.empty_cache()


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
