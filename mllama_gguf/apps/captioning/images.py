"""Finds the images and the pages of documents under a folder, holding only one directory's listing at a time."""

import itertools
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mllama_gguf.apps.captioning.outcome import cause
from mllama_gguf.processing import pages
from mllama_gguf.processing.image_files import identify, reading
from mllama_gguf.processing.suffixes import SUFFIXES

# People expect these to be captioned too, and are told that they are not.
UNREAD_SUFFIXES = frozenset(
    {".djvu", ".eps", ".svg", ".psd", ".jp2", ".tga", ".ppm", ".pgm", ".pbm", ".exr", ".ico"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".mp4", ".mov", ".mkv", ".webm", ".avi"}
)


class Found(NamedTuple):
    name: str  # From the top folder, with forward slashes. A page's is as in scan.pdf#page=2.
    same_stem: list[str]  # The others in its directory whose caption's file could have the same name.
    error: str | None = None  # Then it is a directory that cannot be listed, or a document that cannot be opened.


def caption_stems(name: str) -> list[str]:
    """What the name of its caption's file may begin with. The last is the one that a new file gets.

    A TIFF's first page may have its caption under the name of the whole file.
    """
    file, page = pages.split_page(name)
    if page is None:
        return [_stem(file)]
    return [_stem(file)] * (page == 1 and not _is_pdf(file)) + [f"{_stem(file)}.page-{page:04}"]


def find(folder: Path, only: str | None = None, unread: Callable[[str], object] = lambda _: None) -> Iterator[Found]:
    """In a fixed order, without what is hidden. Links are followed, and each directory comes once.

    `only` is the name of one file in `folder` to look no further than. `unread` is called with the name of each file
    that has one of `UNREAD_SUFFIXES`, or is a PDF that needs the extra.
    """
    if only is not None:
        names = [name for name in _listing(folder)[0] if _is_read(name) and name.startswith(_stem(only))]
        found = _entries(folder, PurePosixPath(), list(dict.fromkeys([only, *names])))
        yield from (each for each in found if pages.split_page(each.name)[0] == only)
        return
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
        for name in itertools.filterfalse(_is_read, names):
            unread(str(place / name))
        yield from _entries(folder, place, list(filter(_is_read, names)))


def _entries(folder: Path, place: PurePosixPath, names: list[str]) -> Iterator[Found]:
    """For these files of one directory."""
    entries: list[Found] = []
    for name in (str(place / name) for name in names):
        try:
            entries += [Found(each, []) for each in _pages(folder / name, name)]
        except (ValueError, OSError) as error:
            entries.append(Found(name, [], cause(error, folder / name)))
    sharing = defaultdict[str, list[str]](list)
    for name in (entry.name for entry in entries if not entry.error):
        for stem in caption_stems(name):
            sharing[stem].append(name)
    for entry in entries:
        others = (other for stem in caption_stems(entry.name) for other in sharing[stem] if other != entry.name)
        yield entry._replace(same_stem=list(dict.fromkeys(others)))


def _pages(path: Path, name: str) -> list[str]:
    """The names of a document's pages. An image, and a TIFF of one page, has just its own."""
    if not is_document(name) or not path.is_file():  # Opening a pipe would wait.
        return [name]
    with path.open("rb") as file:
        if _is_pdf(name):
            count = pages.count_pdf_pages(file, str(path))
        else:
            image = identify(file, str(path))
            with reading(str(path)):
                count = len(pages.tiff_frames(image, file, str(path))) if image.format == "TIFF" else 1
    return [pages.page_name(name, page) for page in range(1, count + 1)] if count > 1 or _is_pdf(name) else [name]


def is_document(name: str) -> bool:
    return name.lower().endswith((".pdf", ".tif", ".tiff"))


def _is_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf")


def _is_read(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES and (not _is_pdf(name) or pages.can_read_pdfs())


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
            elif PurePosixPath(entry.name).suffix.lower() in SUFFIXES | UNREAD_SUFFIXES:
                names.append(entry.name)
    return sorted(names, key=lambda name: (_stem(name), name)), sorted(directories), sorted(links)
