"""Runs requests through the model one at a time, in their order, and away from the event loop."""

import asyncio
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from PIL import Image

from mllama_gguf.generation.batch import Batch
from mllama_gguf.processing.prompt import Content
from mllama_gguf.processing.tiling import TiledImage
from mllama_gguf.serving.failures import STOPPING, Failure
from mllama_gguf.serving.images import Encoded, is_url
from mllama_gguf.serving.jobs import Preparer, Question

T = TypeVar("T")

_DOWNLOADERS = 4
_LARGE_PIXELS = 1 << 24  # One image above this and one below it are decoded at a time, which bounds their memory.
_SMALL_BODY = 1 << 16


@contextmanager
def without_a_team() -> Iterator[None]:
    """For loading. With a second team of threads beside the model's own, OpenMP sleeps between operators."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Left(BaseException):
    """The client has gone. Like a cancellation, this passes through code that turns errors into messages."""


def _checker(left: threading.Event) -> Callable[[], None]:
    def check() -> None:
        if left.is_set():
            raise _Left

    return check


class _Lane:
    """Threads whose queue is the event loop's, so that work that is cancelled while it waits is freed at once."""

    def __init__(self, threads: int) -> None:
        self._free, self._pool = asyncio.Semaphore(threads), ThreadPoolExecutor(threads)
        self._running: set[Future[Any]] = set()

    @property
    def working(self) -> bool:
        return any(not each.done() for each in self._running)

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        self._running.add(submitted := self._pool.submit(work))

        def finish(done: asyncio.Future[T]) -> None:
            self._running.discard(submitted)
            self._free.release()
            if error := done.exception():  # Its frames may hold a gigabyte of pixels, in a cycle.
                traceback.clear_frames(error.__traceback__)

        (running := asyncio.wrap_future(submitted)).add_done_callback(finish)
        await asyncio.wait([running])  # Being cancelled leaves it running.
        return running.result()


class Engine:
    def __init__(self, preparer: Preparer) -> None:
        self.preparer, self.generating = preparer, False
        # Each kind of work has its own lane, so that text never waits behind images, nor small ones behind large.
        self._lanes = [_Lane(1) for _ in range(6)] + [_Lane(_DOWNLOADERS)]
        self._bodies, self._text, self._headers, self._small, self._large, self._model, self._downloads = self._lanes
        self._downloaded = asyncio.Semaphore(_DOWNLOADERS)  # Held until the bytes are let go.
        # malloc keeps Pillow's usual blocks of 16 MiB once they are freed.
        Image.core.set_block_size(1 << 26)  # type: ignore[attr-defined]
        self._last: Content = []
        self._answering: set[asyncio.Future[None]] = set()

    @property
    def working(self) -> bool:
        return any(lane.working for lane in self._lanes)

    def stop(self) -> None:
        """Fail the requests that are running or waiting, while their clients can still be told."""
        for running in self._answering:
            running.cancel()

    async def parse(self, read: Callable[[bytearray], T], body: bytearray) -> T:
        """It empties `body`."""

        def work() -> T:
            try:
                return read(body)
            finally:
                body.clear()

        return work() if len(body) < _SMALL_BODY else await self._bodies.run(work)

    async def prepare(self, question: Question, left: threading.Event) -> Batch:
        """Bad input fails here, without waiting for the model. The work stops once `left` is set."""
        batch = await self._text.run(partial(self.preparer.batch, question))
        start, check, sources = time.perf_counter(), _checker(left), [each.source for each in question.images]

        def opening(source: str) -> Callable[[], Encoded]:
            return partial(self.preparer.access.open, source, check)

        async def tiled(image: Encoded) -> TiledImage:
            lane = self._large if image.pixels > _LARGE_PIXELS else self._small
            return await lane.run(partial(image.tiled, self.preparer.pipe.processor._vision(), check))

        # Every header is checked before any pixel is decoded.
        at_hand = [None if is_url(source) else await self._headers.run(opening(source)) for source in sources]
        images = []
        for source, image in zip(sources, at_hand, strict=True):
            if image:
                images.append(await tiled(image))
                continue
            async with self._downloaded:
                images.append(await tiled(await self._downloads.run(opening(source))))
        batch.set_images(images, time.perf_counter() - start)
        return batch

    async def pieces(self, batch: Batch, left: threading.Event) -> AsyncIterator[str]:
        """The model does not wait for a slow reader, and stops at the next token once `left` is set."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[str | None]()

        def emit(piece: str) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, piece)

        running = asyncio.ensure_future(self._model.run(partial(self._generate, batch, emit, left)))
        running.add_done_callback(lambda _: queue.put_nowait(None))
        self._answering.add(running)
        try:
            while (piece := await queue.get()) is not None:
                yield piece
            if running.cancelled():
                raise Failure(503, STOPPING)
            await running
        finally:
            self._answering.discard(running)
            running.cancel()

    def _generate(self, batch: Batch, emit: Callable[[str], None], left: threading.Event) -> None:
        check = _checker(left)
        # A reused cache changes the rounding. So only a conversation's own next turn gets it, and any other request
        # has the very answer that it would have alone.
        pipe, content = self.preparer.pipe, batch.requests[0].prompt.content()
        if len(content) <= len(self._last) or content[: len(self._last)] != self._last:
            pipe._runner.forget_text()
        self._last, self.generating = content, True
        try:
            with suppress(_Left), closing(pipe._run(batch, check)) as pieces:
                check()
                for piece in pieces:
                    emit(piece)
        finally:
            self.generating = False
            batch.free()
