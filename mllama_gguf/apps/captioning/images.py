"""Finds the images and the pages of documents under a folder, holding only one directory's listing at a time."""

import itertools
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mllama_gguf.apps.captioning.outcome import cause
from mllama_gguf.processing import pages, pdf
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
    error: str | None = None  # Then it is a directory that cannot be listed, or a document or page that is not found.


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

    `only` is the name of one file or page in `folder` to look no further than. `unread` is called with the name of
    each file that has one of `UNREAD_SUFFIXES`, or is a PDF that needs the extra.
    """
    if only is not None:
        yield from _named(folder, only)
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


def _named(folder: Path, only: str) -> list[Found]:
    """Its neighbours are opened too, if one's caption could have the same name."""
    file, page = pages.split_page(only)
    fold, root = _folding(folder / file), _root(file)
    near = [name for name in _listing(folder)[0] if _is_read(name) and _root(name) == root and fold(name) != fold(file)]
    found = [
        each for each in _entries(folder, PurePosixPath(), [file, *near]) if pages.split_page(each.name)[0] == file
    ]
    if page is None:
        return found
    if found[-1].error and page >= len(found):
        return found[-1:]
    return [found[pages.page_index(str(folder / file), page, len(found))]]


def _entries(folder: Path, place: PurePosixPath, names: list[str]) -> Iterator[Found]:
    """For these files of one directory."""
    entries: list[Found] = []
    for name in (str(place / name) for name in names):
        try:
            entries += _pages(folder / name, name)
        except Exception as error:  # However a parser fails, the other files go on.
            entries.append(Found(name, [], cause(error, folder / name)))
    fold, sharing = _folding(folder / place / names[0]) if names else str, defaultdict[str, list[str]](list)
    for name in (entry.name for entry in entries if not entry.error):
        for stem in map(fold, caption_stems(name)):
            sharing[stem].append(name)
    for entry in entries:
        others = (other for stem in caption_stems(entry.name) for other in sharing[fold(stem)] if other != entry.name)
        yield entry._replace(same_stem=list(dict.fromkeys(others)))


def _pages(path: Path, name: str) -> list[Found]:
    """A document's pages, and then the first that it has lost. An image, and a TIFF of one page, is just itself."""
    if not is_document(name) or not path.is_file():  # Opening a pipe would wait.
        return [Found(name, [])]
    count, lost = 1, []
    with path.open("rb") as file:
        if _is_pdf(name):
            count = pdf.count_pdf_pages(file, str(path))
        elif (image := identify(file, str(path))).format == "TIFF":
            with reading(str(path)):
                tiff = pages.tiff_pages(image, file, str(path))
            count = len(tiff.frames)
            lost = [Found(pages.page_name(name, count + 1), [], tiff.damage("The file"))] * tiff.is_cut
    names = [pages.page_name(name, page) for page in range(1, count + 1)] if count > 1 or _is_pdf(name) else [name]
    return [Found(each, []) for each in names] + lost


def _folding(file: Path) -> Callable[[str], str]:
    """What makes two names equal if the file's disk takes them for one, as it does A.txt and a.txt on Windows."""
    with suppress(OSError):
        if file.samefile(file.with_suffix(file.suffix.swapcase())):
            return str.casefold
    return str


def _root(name: str) -> str:
    """What all files whose captions could collide have in common."""
    return _stem(name).casefold().partition(".page-")[0]


def is_document(name: str) -> bool:
    return name.lower().endswith((".pdf", ".tif", ".tiff"))


def _is_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf")


def _is_read(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES and (not _is_pdf(name) or pdf.can_read_pdfs())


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
