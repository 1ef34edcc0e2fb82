"""Text completions: prompts with no chat template, in which special tokens count."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import Request
from pydantic import StrictInt
from starlette.responses import JSONResponse, Response

from mllama_gguf.apps.serving.card import Card
from mllama_gguf.apps.serving.dispatch import Dispatcher, Piece, joined
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.fields import List, TopLogprobs
from mllama_gguf.apps.serving.openai.common import Body, Choices
from mllama_gguf.apps.serving.requests import ChatRequest, Preparer

_MAX_TOKENS = 16  # The protocol's default, since a model that is not chatting may never stop.


class Completion(Choices):
    prompt: str | List[str] | List[StrictInt] | List[List[StrictInt]]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    unsupported: ClassVar = {
        **Body.unsupported,
        **dict.fromkeys(["suffix", "tools", "max_completion_tokens"], ()),
        "add_special_tokens": (True,),
    }

    @property
    def prompts(self) -> Sequence[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt

    def chat_request(self, preparer: Preparer) -> ChatRequest:
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs is not supported: only an answer's tokens have log probabilities."
            raise APIError(400, message, param="echo", code="unsupported_parameter")
        if [] in self.prompts:
            raise APIError(400, "A prompt has no tokens.", param="prompt")
        limit = self.max_tokens or preparer.defaults.get("max_new_tokens", _MAX_TOKENS)
        keywords = self.keywords(
            max_new_tokens=preparer.client.max_length if limit == -1 else limit,
            json_schema=self.response_format.wanted_schema(),
            logprobs=self.logprobs,
        )
        return ChatRequest([], keywords, self.caller(), raw=self.prompts, answers=self.n)


async def answer(request: Request, dispatcher: Dispatcher, card: Card) -> Response:
    body = await dispatcher.parse(Completion.parse, request.state.body)
    prepared, pieces = await dispatcher.submit(body.chat_request(dispatcher.preparer), request.state.exchange)
    offsets = dict[int, int]()  # Where each row's next token is in its text.

    def prompt_text(row: int) -> str:
        given, tokenizer = body.prompts[row // body.n], prepared[row].answer.tokenizer
        return given if isinstance(given, str) else b"".join(map(tokenizer.spelling, given)).decode(errors="replace")

    def choice(piece: Piece) -> dict[str, Any]:
        before = "" if piece.row in offsets else prompt_text(piece.row)
        tokens = [entry["token"] for entry in piece.logprobs]
        *starts, offsets[piece.row] = itertools.accumulate(
            map(len, tokens), initial=offsets.get(piece.row, len(before))
        )
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in piece.logprobs],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in [*entry["top_logprobs"], entry]} for entry in piece.logprobs
            ],
            "text_offset": starts,
        }
        return {
            "index": piece.row,
            "text": before * body.echo + piece.text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": prepared[piece.row].answer.finish_reason if piece.is_last else None,
        }

    head = body.head(card, "cmpl-", "text_completion")
    if body.stream:
        return body.streamed(head, (choice(piece) async for piece in pieces), prepared)
    choices = list(map(choice, await joined(pieces)))
    return JSONResponse(head | {"choices": choices, "usage": body.usage(prepared)})
