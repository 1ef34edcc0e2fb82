"""What the model has computed for drafted tokens, until the answers reach them."""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from mllama_gguf.engine.pool import KVPool
from mllama_gguf.engine.request import Request


class DraftedRow(NamedTuple):
    position: int
    token: int
    slot: int  # Where its KV is.
    logits: Tensor  # Those after it.


class Lookahead:
    """Its slots are taken from the pool but are not in the prefix cache, so a rejected token's KV is never found."""

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._rows: dict[Request, deque[DraftedRow]] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._rows

    def keep(self, request: Request, rows: Sequence[DraftedRow]) -> None:
        self._pool.take([row.slot for row in rows])
        self._rows[request] = deque(rows)

    def accept(self, request: Request) -> DraftedRow:
        """The row of the request's latest token. Its slot is as if just reserved."""
        row = self._rows[request].popleft()
        self._pool.free([row.slot])
        if not self._rows[request]:
            del self._rows[request]
        return row

    def prune(self, running: Container[Request]) -> None:
        """Keep only the rows of `running` requests whose latest token is the drafted one, or is yet to be chosen."""
        for request, (first, *_) in list(self._rows.items()):
            if request.logits is not None and request in running:
                continue
            is_next = first.position == len(request.slots) == request.length - 1
            if not (request in running and is_next and request.token(first.position) == first.token):
                self.discard([request])

    def discard(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._pool.free([row.slot for row in self._rows.pop(request, ())])
