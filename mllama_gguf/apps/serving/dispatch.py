"""Prepares requests and feeds them to the engine, all away from the event loop."""

import asyncio
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from mllama_gguf.apps.serving.exchange import Exchange
from mllama_gguf.apps.serving.failures import STOPPING, APIError, blaming
from mllama_gguf.apps.serving.images import EncodedImage
from mllama_gguf.apps.serving.requests import ChatRequest, Preparer
from mllama_gguf.engine.request import Request, TokenEvent
from mllama_gguf.processing.download import is_url
from mllama_gguf.processing.prompt import Content, TiledImage

T = TypeVar("T")

_DOWNLOADERS = 4
_LARGE_PIXELS = 1 << 24  # One image above this and one below it are decoded at a time, which bounds their memory.
_SMALL_BODY = 1 << 16
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@contextmanager
def single_threaded() -> Iterator[None]:
    """For loading. If a second thread has a pool of OpenMP's threads, the model's own pool sleeps between operators."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Disconnected(BaseException):
    """The client has gone. Like a cancellation, this passes through code that turns errors into messages."""


class _WorkerPool:
    """Threads whose queue is the event loop's, so that work that is cancelled while it waits is freed at once."""

    def __init__(self, threads: int) -> None:
        self._free, self._executor = asyncio.Semaphore(threads), ThreadPoolExecutor(threads)
        self._running: set[Future[Any]] = set()

    @property
    def working(self) -> bool:
        return any(not each.done() for each in self._running)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._running.add(submitted := self._executor.submit(work))
        return submitted

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        submitted = self.submit(work)

        def finish(done: asyncio.Future[T]) -> None:
            self._running.discard(submitted)
            self._free.release()
            if error := done.exception():  # Its frames may hold a gigabyte of pixels, in a cycle.
                traceback.clear_frames(error.__traceback__)

        (running := asyncio.wrap_future(submitted)).add_done_callback(finish)
        await asyncio.wait([running])  # Being cancelled leaves it running.
        return running.result()


class Piece(NamedTuple):
    text: str
    logprobs: list[dict[str, Any]]  # Of the tokens since the last piece.
    row: int = 0  # Which of the requests it is from.
    is_last: bool = False  # Then it may be empty.


def _logprob_entries(event: TokenEvent) -> list[dict[str, Any]]:
    """In both protocols' shape: one, or none if they were not asked for or the token only ends the answer."""
    answer = event.request.answer
    if event.logprobs is None or event.token in answer.stop_ids:
        return []

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = answer.tokenizer.spelling(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    top = [entry(*each) for each in event.logprobs.top]
    return [entry(event.logprobs.id, event.logprobs.logprob) | {"top_logprobs": top}]


async def joined(pieces: AsyncIterator[Piece]) -> list[Piece]:
    """One for each request, in their order."""
    rows = defaultdict[int, list[Piece]](list)
    async for piece in pieces:
        rows[piece.row].append(piece)
    return [
        Piece("".join(each.text for each in own), [entry for each in own for entry in each.logprobs], row, True)
        for row, own in sorted(rows.items())
    ]


class Dispatcher:
    def __init__(self, preparer: Preparer, parallel: int) -> None:
        """`parallel` is the most requests that run together."""
        self.preparer, self._engine = preparer, preparer.client.engine
        self._engine.max_running = parallel
        # Each kind of work has its own pool, so that text never waits for images, nor small images for large ones.
        self._pools = [_WorkerPool(1) for _ in range(6)] + [_WorkerPool(_DOWNLOADERS)]
        self._bodies, self._text, self._headers, self._small, self._large, self._model, self._downloads = self._pools
        self._downloaded = asyncio.Semaphore(_DOWNLOADERS)  # Held until the downloaded bytes are freed.
        # malloc keeps Pillow's usual blocks of 16 MiB once they are freed.
        Image.core.set_block_size(1 << 26)  # type: ignore[attr-defined]
        self._last: tuple[str | None, Content] = None, []  # The latest request's salt and prompt.
        self._in_flight: dict[asyncio.Future[None], list[Request]] = {}

    @property
    def working(self) -> bool:
        return any(pool.working for pool in self._pools)

    @property
    def generating(self) -> bool:
        return self._model.working

    @property
    def running(self) -> int:
        """How many answers are in the engine's batch."""
        worker = self._engine.worker
        return sum(not request.done for request in list(worker.scheduler.running)) if worker else 0

    @property
    def waiting(self) -> int:
        unfinished = sum(not request.done for requests in self._in_flight.values() for request in requests)
        return max(unfinished - self.running, 0)

    def prepare_model(self, work: Callable[[], None]) -> None:
        """Before the server runs, do `work` on the model's thread, the only one that may use OpenMP."""
        submitted = self._model.submit(work)
        while wait([submitted], timeout=0.1).not_done:  # On Windows, Ctrl-C cannot end a wait without a limit.
            pass
        submitted.result()

    def stop(self) -> None:
        """Fail the requests that are running or waiting, while their clients can still be told."""
        for running in self._in_flight:
            running.cancel()

    async def parse(self, read: Callable[[bytearray], T], body: bytearray) -> T:
        """It empties `body`."""

        def work() -> T:
            try:
                return read(body)
            finally:
                body.clear()

        return work() if len(body) < _SMALL_BODY else await self._bodies.run(work)

    async def submit(self, chat: ChatRequest, exchange: Exchange) -> tuple[list[Request], AsyncIterator[Piece]]:
        """The requests, and their pieces. Bad input fails here, and the model starts when a piece is asked for."""
        requests, kept = await self._text.run(partial(self.preparer.requests, chat, exchange))
        start = time.perf_counter()
        with blaming("image"):
            images = await self._images([each.source for each in kept], exchange.disconnected)
        for request in requests:
            request.prompt = replace(request.prompt, images=images)
        requests[0].call.aborted = exchange.disconnected
        requests[0].call.first_token_seconds += time.perf_counter() - start
        exchange.requests, exchange.answers = requests, chat.answers
        return requests, self._pieces(requests, exchange)

    async def _images(self, sources: list[str], disconnected: threading.Event) -> list[TiledImage]:
        """Once `disconnected` is set, all work on them stops."""

        def check() -> None:
            if disconnected.is_set():
                raise _Disconnected

        def opening(source: str) -> Callable[[], EncodedImage]:
            return partial(self.preparer.access.open, source, check)

        async def tiled(image: EncodedImage) -> TiledImage:
            pool = self._large if image.pixels > _LARGE_PIXELS else self._small
            return await pool.run(partial(image.tiled, self.preparer.client.prompter, check))

        # Every header is checked before any pixel is decoded.
        local = [None if is_url(source) else await self._headers.run(opening(source)) for source in sources]
        images = []
        for source, image in zip(sources, local, strict=True):
            if image:
                images.append(await tiled(image))
                continue
            async with self._downloaded:
                images.append(await tiled(await self._downloads.run(opening(source))))
        return images

    async def _pieces(self, requests: list[Request], exchange: Exchange) -> AsyncIterator[Piece]:
        """The model does not wait for a slow reader."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[TokenEvent | None]()

        def drive() -> None:
            self._engine.run_until(lambda: all(request.done for request in requests))

        def wake_unless_answered(done: asyncio.Future[None]) -> None:
            if done.cancelled() or done.exception():
                events.put_nowait(None)

        def on_event(event: TokenEvent) -> None:
            if event.token is not None:
                exchange.record_token()
            loop.call_soon_threadsafe(events.put_nowait, event)

        requests[0].call.on_event = on_event
        for request in requests:
            self._limit_prefix_reuse(request)
        self._engine.add(requests)
        # One thread runs the engine until this call is done. Its steps advance the other calls' requests too.
        driving = asyncio.ensure_future(self._model.run(drive))
        driving.add_done_callback(wake_unless_answered)
        self._in_flight[driving] = requests
        try:
            logprobs: dict[Request, list[dict[str, Any]]] = {request: [] for request in requests}  # Until each ends.
            while event := await events.get():
                if event.error:
                    raise event.error
                request, is_last = event.request, bool(event.finish_reason)
                logprobs[request] += _logprob_entries(event)
                if event.text or is_last:
                    yield Piece(event.text, logprobs.pop(request), requests.index(request), is_last)
                    logprobs |= {} if is_last else {request: []}
                if not logprobs:
                    return
            if driving.cancelled():
                raise APIError(503, STOPPING)
            await driving
        except Exception as error:  # A stream's error never reaches the gate.
            exchange.record_failure(failure := APIError.of(error, "schema or sampling options"))
            raise failure from None
        finally:
            self._engine.abort(requests)
            del self._in_flight[driving]
            driving.cancel()

    def _limit_prefix_reuse(self, request: Request) -> None:
        """With `--parallel 1`, only a conversation's next turn uses the prefix cache, so other answers are exact."""
        if self._engine.max_running == 1:
            salt, content = request.params.cache_salt, request.content
            (last_salt, last), self._last = self._last, (salt, content)
            request.reuses_prefix = salt == last_salt and 0 < len(last) < len(content) and content[: len(last)] == last
