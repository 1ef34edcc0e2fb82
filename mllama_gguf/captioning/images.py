"""Finds the images under a folder, holding only one directory's listing at a time."""

import itertools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl"}
)
# People expect these to be captioned too, and are told that they are not.
UNREAD_SUFFIXES = frozenset(
    {".pdf", ".djvu", ".eps", ".svg", ".psd", ".jp2", ".tga", ".ppm", ".pgm", ".pbm", ".exr", ".ico"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".mp4", ".mov", ".mkv", ".webm", ".avi"}
)


class Found(NamedTuple):
    name: str  # From the top folder, with forward slashes.
    namesakes: list[str]  # The others in its directory that differ only in their suffix.
    error: str | None = None  # Then it is a directory that cannot be listed.


def find(folder: Path, unread: Callable[[str], object] = lambda _: None) -> Iterator[Found]:
    """In a fixed order, without what is hidden. Links are followed, and each directory comes once.

    `unread` is called with the name of each file that has one of `UNREAD_SUFFIXES`.
    """
    seen, ahead, linked = set(), [PurePosixPath()], list[PurePosixPath]()
    while ahead or linked:  # A directory's own name is preferred to a link's.
        place = ahead.pop() if ahead else linked.pop(0)
        try:
            if (real := (folder / place).resolve()) in seen:
                continue
            seen.add(real)
            names, directories, links = _listing(real)
        except OSError as error:
            yield Found(f"{place}/", [], f"The folder cannot be read: {error.strerror}.")
            continue
        ahead += [place / name for name in reversed(directories)]
        linked += [place / name for name in links]
        for name in itertools.filterfalse(_is_image, names):
            unread(str(place / name))
        for _, group in itertools.groupby(filter(_is_image, names), key=_stem):
            alike = [str(place / name) for name in group]
            yield from (Found(name, [other for other in alike if other != name]) for name in alike)


def _is_image(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    """Windows has an attribute for it too, as on the recycle bin."""
    if sys.platform == "win32" and entry.stat(follow_symlinks=False).st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
        return True
    return entry.name.startswith(".")


def _listing(directory: Path) -> tuple[list[str], list[str], list[str]]:
    """The names of its images and the like, its directories, and its links to directories."""
    names, directories, links = [], list[str](), list[str]()
    with os.scandir(directory) as entries:
        for entry in entries:
            if _is_hidden(entry):
                continue
            if os.path.isdir(entry):  # noqa: PTH112 (It is false for a loop of links, where `entry.is_dir` raises.)
                (links if entry.is_symlink() else directories).append(entry.name)
            elif _is_image(entry.name) or PurePosixPath(entry.name).suffix.lower() in UNREAD_SUFFIXES:
                names.append(entry.name)
    return sorted(names, key=lambda name: (_stem(name), name)), sorted(directories), sorted(links)
