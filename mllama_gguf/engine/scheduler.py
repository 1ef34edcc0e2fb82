"""Chooses each step, and decides which requests get memory."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.engine.image_cache import CachedImage, ImageCache
from mllama_gguf.engine.kv_cache import KVCache
from mllama_gguf.engine.request import Call, Request
from mllama_gguf.engine.scopes import Scopes

Kind = Literal["decode", "prefill", "encode"]

_KINDS: tuple[Kind, ...] = "decode", "prefill", "encode"  # The first wins a tie.
_HEADROOM = 16  # Slots left for each answer at admission, so that the newcomer is not preempted at once.
_RECOMPUTED_ROWS = 32  # Of a preempted answer in one step.


class Chunk(NamedTuple):
    """Some tokens of a request, starting at the first that lacks its KV."""

    request: Request
    positions: range
    draft: Sequence[int] = ()  # Guesses at the tokens that follow, in a decoding step.

    @property
    def samples(self) -> bool:
        return self.positions.stop == self.request.length

    @property
    def ids(self) -> list[int]:
        return [*map(self.request.token, self.positions), *self.draft]


@dataclass(frozen=True)
class Step:
    """One call of the model: a token of every running answer, a chunk of a prefill, or a part of an image."""

    kind: Kind
    chunks: list[Chunk]  # For "encode", an empty one for each request that waits for the image.
    image: CachedImage | None = None

    @property
    def tokens(self) -> int:
        return sum(len(chunk.positions) for chunk in self.chunks)


class Scheduler:
    """Requests are admitted in their order, while their prompts and images fit the budgets.

    Nothing is set aside for an answer's full length. When answers outgrow the budget, the newest request is preempted:
    it waits again, and later recomputes whatever of its KV was evicted meanwhile.
    """

    def __init__(self, kv_cache: KVCache, image_cache: ImageCache, budgets: Budgets) -> None:
        self.kv_cache, self.image_cache, self._budgets = kv_cache, image_cache, budgets
        self.running: list[Request] = []
        self._scopes = Scopes(kv_cache)
        self._spent, self._clock, self._contested = dict.fromkeys(_KINDS, 0.0), 0.0, False
        self._chunks = 0

    def schedule(self, requests: list[Request], max_running: int) -> Step | None:
        """`requests` run or wait, in their order. None if none of them can go on. The step's tokens fit the budget."""
        while True:
            self._admit(requests, max_running)
            if not (candidates := self._candidates()):
                return None
            step = self._fairest(candidates)
            if self._only(self.running[0]) or self.kv_cache.in_use + step.tokens <= self._budgets.text.limit:
                return step
            self._stop(self._paused(step.chunks[0].request) or max(self.running, key=requests.index))

    def charge(self, step: Step, seconds: float) -> None:
        if self._contested:  # Work that held up nothing is free.
            self._spent[step.kind] += seconds
        if step.kind == "prefill":
            self._chunks += 1
            step.chunks[0].request.latest_chunk = self._chunks

    def remove_done(self) -> None:
        for request in [request for request in self.running if request.done]:
            self._scopes.remember(request)
            self._stop(request)

    def preempt(self, chosen: Callable[[Request], object]) -> None:
        for request in list(filter(chosen, self.running)):
            self._stop(request)

    def _fairest(self, candidates: dict[Kind, Step]) -> Step:
        """Fair queuing: the kinds of work share the time equally while they compete."""
        self._contested = len(candidates) > 1
        if not self._contested:
            self._spent, self._clock = dict.fromkeys(_KINDS, 0.0), 0.0
        for kind in candidates:
            self._spent[kind] = max(self._spent[kind], self._clock)  # A kind saves up no time while it has no work.
        kind = min(candidates, key=lambda kind: (self._spent[kind], _KINDS.index(kind)))
        self._clock = self._spent[kind]
        return candidates[kind]

    def _candidates(self) -> dict[Kind, Step]:
        active = [request for request in self.running if not request.paused]
        starting: dict[Call, Request] = {}  # Of each call, the first request that has no token yet.
        for request in active:
            if not request.answer.tokens:
                starting.setdefault(request.call, request)

        decoding, prefilling, images = [], [], dict[CachedImage, list[Chunk]]()
        for request in active:
            if starting.get(request.call, request) is not request:
                continue
            self._catch_up(request)
            start = len(request.slots)
            if missing := [image for image in request.images.values() if image.slots is None]:
                images.setdefault(missing[0], []).append(Chunk(request, range(start, start)))
            elif request.is_decoding:
                decoding.append(Chunk(request, range(start, start + 1)))
            else:
                prefilling.append(request)

        candidates: dict[Kind, Step] = {}
        if decoding:
            candidates["decode"] = Step("decode", decoding)
        if prefilling:  # The shortest goes first, but the oldest gets every other chunk, or it might never get one.
            chosen = prefilling[0]
            if chosen.latest_chunk == self._chunks:
                chosen = min(prefilling, key=lambda request: request.pending)
            alone = all(request.call is chosen.call for request in active)
            candidates["prefill"] = Step("prefill", [self._next_chunk(chosen, alone=alone)])
        if images:  # One at a time, since an encoding's activations are several times its result.
            image = max(images, key=lambda image: image.encoding is not None)
            candidates["encode"] = Step("encode", images[image], image)
        return candidates

    def _next_chunk(self, request: Request, *, alone: bool) -> Chunk:
        start, prompt = len(request.slots), request.prompt
        if start >= len(prompt.ids):
            rows = 1 if request.ran_out_of_memory else _RECOMPUTED_ROWS  # One is all that it would have needed alone.
            return Chunk(request, range(start, min(start + rows, request.length)))
        size = self._budgets.chunk if alone else self._budgets.shared_chunk
        spans = [prompt.spans[index] for index in request.images]
        ends = [span.stop for span in spans]
        if self._budgets.cuts_at_images:
            ends += (span.start for span in spans[1:] if span.start > start)
        return Chunk(request, range(start, min(start + size, len(prompt.ids), *ends)))

    def _cached(self, request: Request) -> list[int]:
        """The slots that the prefix cache can add. The last token is always computed, for its logits."""
        positions = range(len(request.slots), request.length - 1) if request.reuses_prefix else ()
        return self.kv_cache.match(request.slots, map(request.key, positions))

    def _catch_up(self, request: Request) -> None:
        """Take what others have computed meanwhile, and hold just the images that come into sight next."""
        if found := self._cached(request):
            self.kv_cache.acquire(request.slots, found)
            request.cached_tokens += max(len(request.slots) - request.furthest, 0)
            request.furthest = max(request.furthest, len(request.slots))

        prompt, ahead = request.prompt, request.images_ahead(len(request.slots))
        wanted = [index for index in ahead if prompt.spans[index].stop == prompt.spans[ahead[0]].stop]
        if wanted != list(request.images):
            self._release_images(request)
            for index in wanted:
                request.images[index] = self.image_cache.acquire(request.image_key(index), prompt.images[index])

    def _admit(self, requests: list[Request], max_running: int) -> None:
        running = set(self.running)
        for request in requests:
            if request in running or request.paused or request.done:
                continue
            self._scopes.assign(request)
            while not self._only(request) and not (len(self.running) < max_running and self._fits(request)):
                if not (paused := self._paused(request)):
                    return
                self._stop(paused)
            self.running.append(request)

    def _fits(self, request: Request) -> bool:
        found = self._cached(request)
        text = self.kv_cache.in_use + sum(each.pending + _HEADROOM for each in (*self.running, request))
        if text - self.kv_cache.count_in_use(found) > self._budgets.text.limit:
            return False

        def tiles_ahead(each: Request, position: int) -> dict[Hashable, int]:
            return {each.image_key(at): len(each.prompt.images[at].tiles) for at in each.images_ahead(position)}

        own, others = tiles_ahead(request, len(found)), dict[Hashable, int]()
        for each in self.running if own else ():
            others |= tiles_ahead(each, len(each.slots))
        adds = bool(others) and not own.keys() <= others.keys()  # One request's images fit however large they are.
        return not adds or sum((own | others).values()) * self._budgets.tile_tokens <= self._budgets.images.limit

    def _only(self, request: Request) -> bool:
        """Whether nothing else runs, so that it may pass the budgets."""
        return all(map(request.is_tied_to, self.running))

    def _paused(self, needy: Request) -> Request | None:
        """One that can give its memory to `needy`."""
        return next((request for request in self.running if request.paused and not request.is_tied_to(needy)), None)

    def _stop(self, request: Request) -> None:
        self.kv_cache.release(request.slots)
        self._release_images(request)
        self.running.remove(request)

    def _release_images(self, request: Request) -> None:
        while request.images:
            self.image_cache.release(request.images.popitem()[1], keep=request.stays_cached or not request.done)
