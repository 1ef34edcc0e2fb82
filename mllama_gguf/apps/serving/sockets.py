"""The listening socket."""

import socket
import sys
from typing import Any

MAX_CONNECTIONS = 8192
MAX_WINDOWS_CONNECTIONS = 500  # Python's select() fails there past 512 sockets.


def max_connections() -> int:
    """A quarter of the descriptors stay free, for the model's files, images and downloads."""
    if sys.platform == "win32":
        return MAX_WINDOWS_CONNECTIONS
    import resource

    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if descriptors == resource.RLIM_INFINITY else min(descriptors * 3 // 4, MAX_CONNECTIONS)


class _LimitedListener(socket.socket):
    """Closes a new connection at once if the limit is reached. Out of descriptors, asyncio would flood the log."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._connections: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._connections = [each for each in self._connections if each.fileno() != -1]
        if len(self._connections) >= max_connections():
            connection.close()
            raise ConnectionAbortedError  # asyncio goes on to the next.
        self._connections.append(connection)
        return connection, address


def listen(host: str, port: int) -> socket.socket:
    """Done before loading, so that an address in use is found out at once. Early clients wait for their answer."""
    try:
        # IPv4 first, for a name such as localhost that has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"Cannot listen on {host} at port {port}: {error.strerror}. Set --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it. A piece is small.
    return _LimitedListener(listener)
