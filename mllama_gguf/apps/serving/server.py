"""uvicorn's server, with a deadline for each connection's headers, and one for the answers that run at SIGTERM."""

import asyncio
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from mllama_gguf.apps.serving.dispatch import Dispatcher
from mllama_gguf.apps.serving.failures import log
from mllama_gguf.apps.serving.gate import SEND_SECONDS
from mllama_gguf.apps.serving.sockets import max_connections

HEADER_SECONDS = 20

_GRACE = 1  # Seconds that uploads and slow readers get, once the answers have been stopped.


class _Connection(H11Protocol):
    """uvicorn's only timer runs between a reply and the next byte, so half a header would hold a socket for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) + 1 >= max_connections():  # One place stays free, while any can be spared.
            idle = [each for each in self.connections if isinstance(each, _Connection) and each.is_idle]
            if idle:
                min(idle, key=lambda each: each.timer.when()).transport.abort()
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self.timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.timer.cancel()
        super().connection_lost(exc)

    @property
    def is_idle(self) -> bool:
        """Whether it has no request under way."""
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()

    def _start_timer(self) -> None:
        seconds = SEND_SECONDS if self.transport.get_write_buffer_size() else HEADER_SECONDS
        self.timer = self.loop.call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        if self.is_idle:
            log.debug("Closing a connection that has sent no request in time.")
            self.transport.abort()  # Closing it would wait for the client to read.
        else:
            self._start_timer()


class Server(uvicorn.Server):
    """At SIGTERM its requests get `shutdown_timeout` seconds to finish. Any other signal, or a second, ends them."""

    def __init__(self, app: ASGIApp, dispatcher: Dispatcher, shutdown_timeout: float) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",  # uvloop would accept connections past the listener's limit.
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
        )
        super().__init__(config)
        self._dispatcher, self._shutdown_timeout, self._deadline = dispatcher, shutdown_timeout, 0.0

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if sys.platform != "win32":
            super().run(sockets)
            return
        # The default loop there stops listening for good if one client leaves before it is accepted.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        drains = sig == signal.SIGTERM and not self.should_exit
        self._deadline = time.monotonic() + self._shutdown_timeout if drains else 0.0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # It stops listening, closes the idle connections, and waits for the others.
        closing, tasks = asyncio.ensure_future(super().shutdown(sockets)), self.server_state.tasks
        if tasks and self._deadline:
            message = "Stopping when the requests under way (%d) end, or in %g s. A second signal stops at once."
            log.info(message, len(tasks), self._shutdown_timeout)
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.wait([closing], timeout=0.1)
        self._dispatcher.stop()
        await asyncio.wait([closing], timeout=_GRACE)
        for task in (left := [closing, *tasks]):
            task.cancel()
        await asyncio.wait(left, timeout=_GRACE)
