"""The self-attention KV cache, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mllama_gguf.engine.pool import PADDING_SLOT, KVPool

_ROOT = PADDING_SLOT  # It stands before every sequence's first token.


class Key(NamedTuple):
    content: int | bytes  # A token's id, or an image's digest.
    # Prefill and decode may round differently. A prompt takes either kind of KV, and an answer only its own kind.
    generated: bool
    scope: Hashable = None  # Equal tokens in different scopes share nothing: see `scopes.py`.


class KVCache:
    """A trie of tokens, each with a slot. Requests that begin alike share those slots, with no copy.

    A token that no request holds is idle, and the least recently used is evicted first. Whoever holds a token holds
    all those before it, and releases them last to first. So no token outlives the one before it.
    """

    def __init__(self, pool: KVPool) -> None:
        self.pool = pool
        self._next: dict[tuple[int, Key], int] = {}  # From a slot and the next token to that token's slot.
        self._edges: dict[int, tuple[int, Key]] = {}  # The way back.
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def count_in_use(self, slots: list[int]) -> int:
        return sum(slot in self._users for slot in slots)

    def match(self, held: list[int], keys: Iterable[Key]) -> list[int]:
        """The slots of the longest start of `keys` that is cached after the tokens in `held`."""
        slot, found = held[-1] if held else _ROOT, []
        for key in keys:
            slot = self._next.get((slot, key)) or self._next.get((slot, Key(key.content, True, key.scope)), _ROOT)
            if slot == _ROOT:
                break
            found.append(slot)
        return found

    def acquire(self, held: list[int], slots: list[int]) -> None:
        for slot in slots:
            self._idle.pop(slot, None)
            self._users[slot] = self._users.get(slot, 0) + 1
        held += slots

    def reserve(self, count: int) -> list[int]:
        return self.pool.reserve(count, self._evict)

    def commit(self, held: list[int], keys: Iterable[Key], slots: list[int], *, share: bool) -> None:
        """Add to `held` the tokens whose KV was written to reserved `slots`.

        If another request computed one meanwhile, then with `share` that copy is used, and otherwise it is replaced.
        """
        for key, slot in zip(keys, slots, strict=True):
            edge = held[-1] if held else _ROOT, key
            if not (share and edge in self._next):
                self.pool.take([slot])
                self._next[edge], self._edges[slot] = slot, edge
            self.acquire(held, [self._next[edge]])

    def commit_privately(self, held: list[int], slots: list[int]) -> None:
        """Like `commit`, for tokens that no other request will find, and that are freed on release."""
        self.pool.take(slots)
        self.acquire(held, slots)

    def release(self, held: list[int], keep: int = 0) -> None:
        """All but the first `keep`."""
        while len(held) > keep:
            self._users[slot := held.pop()] -= 1
            if not self._users[slot]:
                del self._users[slot]
                if slot in self._edges:
                    self._idle[slot] = None
                else:
                    self.pool.free([slot])

    def _evict(self) -> bool:
        if not self._idle:
            return False
        slot, _ = self._idle.popitem(last=False)
        if self._next.get(edge := self._edges.pop(slot)) == slot:
            del self._next[edge]
        self.pool.free([slot])
        return True
