"""From the arguments of calling the pipeline to the engine's requests."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mllama_gguf.engine.client import MAX_BATCH, EngineClient
from mllama_gguf.engine.request import Request
from mllama_gguf.errors import InputError, LimitError, warn_of_loss
from mllama_gguf.internals import network_of
from mllama_gguf.mllama.model import MllamaModel
from mllama_gguf.mllama.prompter import Prompter, image_list, images_per_prompt
from mllama_gguf.processing.chat import encode_chat
from mllama_gguf.processing.messages import Turn
from mllama_gguf.processing.prompt import Prompt
from mllama_gguf.processing.tools import Tools

_OF_PROMPTS = "messages", "system", "raw", "chat_template_kwargs", "continue_final_message"


def pop_tools(options: dict[str, Any], *, continuing: bool) -> Tools | None:
    """Takes `tools` and `tool_choice` out of the pipeline's keywords. None if the model is shown no tool."""
    tools = Tools.parse(options.pop("tools", None), options.pop("tool_choice", None))
    if continuing and (options.get("json_schema") is not None or (tools and tools.required)):
        raise InputError(
            "An answer that follows a JSON schema, or must call a tool, cannot continue the final message."
        )
    return tools


@dataclass(frozen=True)
class Client(EngineClient):
    prompter: Prompter

    @property
    def network(self) -> MllamaModel:
        return network_of(self.engine.model)

    def prepare(self, prompt: Any, image: Any, options: Mapping[str, Any]) -> list[Request]:
        """From the arguments of calling the pipeline. Whatever is wrong with them is raised here."""
        start, rest = time.perf_counter(), dict(options)
        tools = pop_tools(rest, continuing=bool(rest.get("continue_final_message")))
        of_prompts = {name: rest.pop(name) for name in _OF_PROMPTS if name in rest}
        prompts = self.prompts(prompt, image, **of_prompts, tools=tools)
        shown = [tools.beside_an_image() if tools and each.images else tools for each in prompts]
        for each, own_tools in zip(prompts, shown, strict=True):
            self._check_room(each, own_tools)
        requests = self.requests(prompts, rest, start=start, tools=tools)
        if tools and None in shown:
            warn_of_loss("The tools are left out beside an image, where this model calls none unless one is required.")
            for request, plain, own_tools in zip(requests, self.requests(prompts, rest), shown, strict=True):
                if not own_tools:
                    request.answer, request.guide = plain.answer, plain.guide
        return requests

    def tool_tokens(self, tools: Tools | None) -> int:
        """How many tokens they add to a prompt."""
        if tools is None:
            return 0
        asked = [Turn("user", ["Hello"])], self.prompter.tokenizer, self.prompter.template
        return len(encode_chat(*asked, tools=tools)) - len(encode_chat(*asked))

    def _check_room(self, prompt: Prompt, tools: Tools | None) -> None:
        try:
            self.room_after(prompt)
        except LimitError as error:
            if tools is None:
                raise
            raise LimitError(f"{error} The tools take {self.tool_tokens(tools)} of its tokens.") from None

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
