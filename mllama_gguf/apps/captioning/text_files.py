"""Captions in a text file for each image."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from mllama_gguf.apps.captioning.images import Found, caption_stems
from mllama_gguf.apps.captioning.ledger import Ledger
from mllama_gguf.apps.captioning.outcome import Outcome
from mllama_gguf.loaders.atomic import replacing, sweep
from mllama_gguf.processing.suffixes import SUFFIXES

_MOST_SHOWN = 1 << 16  # Bytes of a caption file that someone else wrote.


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"Cannot write under {nearest}. Name another place with --out, --jsonl or --report.")


class _CreatedMeanwhile(Exception):
    """The caption's file was made during this run."""


class TextFiles:
    """Each is at the same place under `folder` as its image is under `images`."""

    def __init__(self, folder: Path, images: Path, extension: str, tags: str | None, *, overwrite: bool) -> None:
        """`tags` is the extension of the files that the prompt reads, if it reads any."""
        if extension.lower() in SUFFIXES:
            raise ValueError(f"Captions cannot end in {extension}, as images do.")
        if (folder, extension) == (images, tags):  # A second run would take captions for tags.
            raise ValueError(
                f"The {extension} files would be both the tags and the captions. Put the captions elsewhere with "
                "--extension, --out or --jsonl, or add to them with --append."
            )
        check_writable(folder)
        self._folder, self._extension, self._overwrite = folder, extension, overwrite
        self._ledger = None if folder == images else Ledger(folder / ".captions.images", images, folder)

    def sweep(self, directories: Iterable[str]) -> None:
        """Remove what killed runs were writing for the images of those directories."""
        for directory in directories:
            sweep(self._folder / directory)

    def place(self, image: str) -> str:
        """The name of its caption's file."""
        *earlier, name = (stem + self._extension for stem in caption_stems(image))
        return next((each for each in earlier if os.path.lexists(self._folder / each)), name)

    def _path(self, image: str) -> Path:
        return self._folder / self.place(image)

    def conflict(self, image: Found) -> str | None:
        path, exists = self._path(image.name), self.exists(image.name)
        if image.same_stem:
            others = " and ".join(Path(name).name for name in image.same_stem)
            return f"It would share {path.name} with {others}. Rename one, or use --jsonl."
        if exists and self._ledger and (why := self._ledger.conflict(self.place(image.name), image.name)):
            return f"{why} Name another folder with --out."
        if (self._overwrite or not exists) and os.path.isdir(path.parent) and not os.access(path.parent, os.W_OK):  # noqa: PTH112
            return f"Its caption cannot be written: {path.parent} is read-only."
        return None

    def exists(self, name: str) -> bool:
        return os.path.lexists(self._path(name))

    def has(self, name: str) -> bool:
        return self.exists(name)

    def write(self, outcome: Outcome) -> bool:
        """False if another run or a person wrote the caption meanwhile."""
        path = self._path(outcome.name)
        try:
            with replacing(path) as file:
                file.write(outcome.text.encode(errors="replace") + b"\n")
                if not self._overwrite and self.has(outcome.name):
                    raise _CreatedMeanwhile
                if self._ledger:
                    self._ledger.add(self.place(outcome.name), outcome.name)
        except _CreatedMeanwhile:
            if path.name not in (each.name for each in path.parent.iterdir()):  # A.jpg's, where case is ignored.
                raise FileExistsError(errno.EEXIST, "It is another image's caption too", str(path)) from None
            if why := self.conflict(Found(outcome.name, [])):
                raise FileExistsError(errno.EEXIST, why.rstrip("."), str(path)) from None
            return False
        return True

    def read(self, name: str) -> str:
        with self._path(name).open("rb") as file:
            return file.read(_MOST_SHOWN).decode("utf-8-sig", "replace").rstrip("\n")

    def close(self) -> None:
        if self._ledger:
            self._ledger.warn_of_doubts()
