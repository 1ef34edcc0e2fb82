"""A web server on the loopback interface that never finishes its answer."""

import contextlib
import socket
import threading


@contextlib.contextmanager
def trickling(monkeypatch, start=b"HTTP/1.1 200 OK\r\n\r\n"):
    """Yields its URL, and two events: that a client has come, and that it has hung up."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    come, gone = threading.Event(), threading.Event()

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            come.set()
            connection.sendall(start)
            while not gone.wait(0.02):
                connection.sendall(b"x")
        gone.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", (come, gone)
        finally:
            gone.set()
