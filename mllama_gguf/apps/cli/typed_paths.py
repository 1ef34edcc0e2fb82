"""Finds paths in a line of the chat, as they are typed, or quoted and escaped by a shell or a drag."""

import io
import os
import re
import shlex
import sys
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mllama_gguf.paths import typed_path
from mllama_gguf.processing.pages import split_page
from mllama_gguf.processing.suffixes import SUFFIXES

_WINDOWS = sys.platform == "win32"
_LONGEST_PATH = 1024
_START = re.compile(
    r"""(?:(?<!\S)|(?<=[?!,;])|(?<=\w\w[.:]))(?:& )?(?=['"]?(?:/(?!/)|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file://))"""
)  # PowerShell adds the &.
_END = re.compile(
    rf"""(?:{"|".join(map(re.escape, SUFFIXES))})['"]?(?:#page=\d+['"]?)?(?![\w/\\]|\.\w)""", re.IGNORECASE
)


def dropped_images(line: str) -> tuple[list[str], str]:
    """The images whose whole paths are in the line, and the rest of it. A bare name is only text."""
    sources, kept, at = [], [], 0
    for start in _START.finditer(line):
        for end in _END.finditer(line, start.end(), start.end() + _LONGEST_PATH) if start.start() >= at else ():
            source, after = split_source(line[start.end() : end.end()])
            if not after and is_there(source):
                sources.append(source)
                kept.append(line[at : start.start()])
                at = end.end()
                break
    rest = line[at:]
    gap = "" if rest.startswith(tuple("?!.,;:")) else " "
    return sources, (" ".join(filter(None, map(str.strip, kept))) + gap + rest.lstrip()).strip()


def leading_path(line: str) -> str | None:
    """The start of a line that begins with /, if that reads as an image's path and not as a command."""
    first, end = line.split()[0], _END.search(line)
    return line[: end.end()] if end and ("/" in first[1:] or end.end() <= len(first)) else None


def split_source(rest: str) -> tuple[str, str]:
    """An image and the text after it."""
    if is_there(rest) and not (_WINDOWS and rest.startswith('"')):  # There, a name cannot hold that quote.
        return rest, ""
    words = shlex.shlex(unread := io.StringIO(rest), posix=True)
    words.whitespace_split, words.commenters = True, ""
    if _WINDOWS:  # A backslash separates folders there.
        words.escape = ""
    with suppress(ValueError):  # A quote that is not closed is part of the name.
        plain = rest.split()[0]
        first = plain if re.match(r"(?i)(https?|file)://", plain) else words.get_token() or ""
        after = rest.removeprefix(plain) if first == plain else unread.read()
        if first.startswith("file://"):
            url = urlsplit(first)
            first = url2pathname(url.path) + f"#{url.fragment}" * url.fragment.startswith("page=")
        if is_there(first) or "://" in plain or rest[0] in "\"'" or not after.strip():
            return first, after.strip()
    # A name with spaces, and then text.
    splits = ((rest[: gap.start()], rest[gap.end() :]) for gap in re.finditer(r"\s+", rest))
    return next((split for split in splits if is_there(split[0])), (rest, ""))


def is_there(path: str) -> bool:
    # pathlib raises for a long or odd name.
    return any(os.path.isfile(typed_path(each)) for each in {path, split_page(path)[0]})  # noqa: PTH113
