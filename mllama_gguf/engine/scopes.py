"""Keeps requests that have a cache salt from sharing anything less than a whole message.

Each token gets a scope, which is part of its key in the KV cache. A prompt's token has a digest of the salt and of the
prompt up to the end of its message, and an answer has a scope of its own. So two messages that only begin alike share
no slot, and neither a count, nor a time, nor what is evicted can show that they do.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import takewhile
from typing import NamedTuple

from mllama_gguf.engine.kv_cache import Key, KVCache
from mllama_gguf.engine.request import Request
from mllama_gguf.processing.prompt import Content

_REMEMBERED_TOKENS = 1 << 18


class _Message(NamedTuple):
    """It ends with a token that ends an answer, or with the prompt. So a raw prompt may be all one message."""

    before: bytes  # A digest of the salt and the earlier messages.
    content: Content
    digest: bytes  # Of both.


class Scopes:
    """A next turn quotes an answer whole, and by that gets the scopes under which the answer was cached."""

    def __init__(self, kv_cache: KVCache) -> None:
        self._kv_cache = kv_cache
        # From a message that an answer completed, by `_wording`, to its tokens' keys. The least recently used is first.
        self._answers: OrderedDict[bytes, list[Key]] = OrderedDict()
        self._tokens = 0

    def assign(self, request: Request) -> None:
        if request.params.cache_salt is None or request.scopes:
            return
        scopes, cached = list[Hashable](), list[int]()
        for message in _messages(request):
            keys = [Key(each, False, message.digest) for each in message.content]
            before = cached if len(cached) == len(scopes) else None
            # A conversation that was cached without its answers keeps its own keys, though another gets those answers.
            if before is None or len(self._kv_cache.match(before, keys)) < len(keys):
                quoted = self._quoted(request, message)
                keys[: len(quoted)] = quoted
            cached += [] if before is None else self._kv_cache.match(before, keys)
            scopes += (key.scope for key in keys)
        request.scopes = [*scopes, object()]

    def _quoted(self, request: Request, message: _Message) -> list[Key]:
        """The keys of as much of the message as is an earlier answer's very tokens."""
        if (wording := _wording(request, message)) not in self._answers:
            return []
        self._answers.move_to_end(wording)
        pairs = zip(self._answers[wording], message.content, strict=False)
        return [key for key, _ in takewhile(lambda pair: pair[0].content == pair[1], pairs)]

    def remember(self, request: Request) -> None:
        """Its answer has ended, and it still holds its slots."""
        answer = request.answer
        if not (request.scopes and request.stays_cached and answer.tokens):
            return
        *_, last = _messages(request)
        start = len(request.prompt.ids) - len(last.content)
        text = b"".join(map(answer.tokenizer.token_bytes, answer.tokens)) if answer.tool_calls else answer.text.encode()
        wording = _wording(request, last, text)

        keys = self._answers.pop(wording, [])
        self._tokens -= len(keys)
        # An equal answer that is still cached stays, since later turns may follow it. Its last token has no KV.
        if not keys or len(self._kv_cache.match(request.slots[:start], keys)) < len(keys) - 1:
            keys = list(map(request.key, range(start, request.length)))
        self._answers[wording] = keys
        self._tokens += len(keys)
        while self._tokens > _REMEMBERED_TOKENS:
            self._tokens -= len(self._answers.popitem(last=False)[1])


def _messages(request: Request) -> Iterator[_Message]:
    """The last is the one that the answer completes, and may be empty."""
    stops, content = request.answer.tokenizer.stop_ids, request.content
    ends = [end for end, token in enumerate(content, 1) if token in stops or end == request.prompt.tools_end]
    before = _digest(request.params.cache_salt)
    for start, end in zip([0, *ends], [*ends, len(content)], strict=True):
        yield (message := _Message(before, content[start:end], _digest(before, content[start:end])))
        before = message.digest


def _wording(request: Request, message: _Message, answer: bytes = b"") -> bytes:
    """A digest that does not depend on how a template trims the message's text, or on how that is cut into tokens."""
    tokenizer = request.answer.tokenizer
    content = [each for each in message.content if each not in tokenizer.stop_ids]
    text = b"".join([each if isinstance(each, bytes) else tokenizer.token_bytes(each) for each in content])
    return _digest(message.before, b"".join((text + answer).split()))


def _digest(*values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()
