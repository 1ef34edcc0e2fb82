"""The standard streams, which behave alike on every system."""

import codecs
import errno
import io
import os
import sys

from mllama_gguf.terminal import printable

MAX_PIPE_BYTES = 1 << 30


def prepare() -> None:
    """On Windows a pipe or a file would get the ANSI code page, which lacks most characters. Its console has all."""
    utf_8 = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            errors = "backslashreplace" if stream.errors == "strict" else stream.errors
            stream.reconfigure(encoding="utf-8" if utf_8 else None, errors=errors)
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        encoding = "utf-8-sig" if utf_8 or codecs.lookup(sys.stdin.encoding).name == "utf-8" else None
        sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)


def read_pipe() -> bytes:
    """An image's bytes."""
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("--image - reads an image from a pipe, and there is none.")
    data = sys.stdin.buffer.read(MAX_PIPE_BYTES + 1)
    if len(data) > MAX_PIPE_BYTES:
        raise ValueError(f"The image in the pipe is larger than the limit of {MAX_PIPE_BYTES >> 20} MiB.")
    return data


def say(text: str) -> None:
    """Print what is not a result."""
    print(printable(text), file=sys.stderr)


def show(text: str = "", end: str = "\n") -> None:
    """Print a result at once. Raises `BrokenPipeError` if the reader has left."""
    try:
        print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # Its C library's word for that.
            raise BrokenPipeError from error
        raise
