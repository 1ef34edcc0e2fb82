"""One answer as it grows: its tokens, its text, and when it ends."""

import codecs
from collections.abc import Sequence
from typing import Literal

from mllama_gguf.processing.calls import TAG, CallReader
from mllama_gguf.processing.tokenizer import PYTHON_TAG, Tokenizer
from mllama_gguf.processing.tools import ToolCall, Tools

FinishReason = Literal["stop", "length"]


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        stops: Sequence[str],
        *,
        ignore_eos: bool = False,
        tools: Tools | None = None,
    ) -> None:
        stops = () if tools and tools.required else stops  # Half a call is of no use.
        self.tokens: list[int] = []
        self.text = ""
        self.tool_calls: list[ToolCall] = []  # Then the text is what came before them, which is usually nothing.
        self.finish_reason: FinishReason | None = None
        self.limit, self.tokenizer, self._stops = limit, tokenizer, stops
        # A control token adds no text, so a stop string that spells one stands for the token.
        self.stop_ids = {tokenizer.special[stop] for stop in stops if stop in tokenizer.special}
        self.stop_ids |= set() if ignore_eos else tokenizer.stop_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # Keeps half a character to itself.
        self._held = ""  # Text that may turn out to begin a stop string.
        self._calls = CallReader(tools) if tools else None

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        self.tokens.append(token)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"

        is_tag = bool(self._calls) and token == self.tokenizer.special.get(PYTHON_TAG)
        data = b"" if self.finish_reason == "stop" or is_tag else self.tokenizer.token_bytes(token)
        # A character that the limit cuts in half is dropped.
        pending = self._held + self._utf8.decode(data, final=self.finish_reason == "stop") + TAG * is_tag
        if found := [pending.index(stop) for stop in self._stops if stop in pending]:
            self.finish_reason, end = "stop", min(found)
        elif self.finish_reason:
            end = len(pending)
        else:
            starts = (i for i in range(len(pending)) if any(stop.startswith(pending[i:]) for stop in self._stops))
            end = next(starts, len(pending))
        piece, self._held = pending[:end], pending[end:]
        if self._calls:
            piece = self._calls.add(piece)
            if self.finish_reason:
                rest, self.tool_calls = self._calls.finish(is_whole=token in self.stop_ids)
                piece += rest
        self.text += piece
        return piece
