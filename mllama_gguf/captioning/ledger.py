"""Records which picture each caption is of, where captions are kept apart from their pictures.

A caption is found by its picture's name, and two folders often have the same names.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from mllama_gguf.errors import warn_once
from mllama_gguf.paths import naming

LEDGER_VERSION = 1


class Ledger:
    """A hidden file of JSON Lines, which is only ever appended to. A caption's last line counts."""

    def __init__(self, path: Path, pictures: Path, captions: Path) -> None:
        self._path, self._pictures, self._captions = path, pictures, captions
        self._ours: set[str] = set()
        self._others: dict[str, tuple[str, str]] = {}  # The folder that each came from, and its picture's digest.
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A kill cut it short, before its caption was written.
                    self._note(json.loads(line))

    def _note(self, entry: object) -> None:
        match entry:
            case {"version": 1, "caption": str(caption), "folder": str(folder), "sha256": str(digest)}:
                if folder == str(self._pictures):
                    self._ours.add(caption)
                    self._others.pop(caption, None)
                else:
                    self._others[caption] = folder, digest
                    self._ours.discard(caption)

    def clash(self, caption: str, picture: str) -> str | None:
        """Why an existing caption is not this picture's. A folder that was moved or copied still has its captions."""
        if caption in self._others:
            folder, digest = self._others[caption]
            if self._digest(picture) != digest:
                return f"Its place in {self._captions} holds the caption of another picture, from {folder}."
        elif caption not in self._ours and not self._captions.is_relative_to(self._pictures):
            warn_once(
                f"{self._captions} has captions that do not record their pictures. By their names, they are taken "
                f"to be of those in {self._pictures}."
            )
        return None

    def add(self, caption: str, picture: str) -> None:
        folder, digest = str(self._pictures), self._digest(picture)
        entry = {"version": LEDGER_VERSION, "caption": caption, "folder": folder, "sha256": digest}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with naming(self._path), self._path.open("ab") as file:
            # The line end comes first, so that nothing joins a line that was cut short.
            file.write(b"\n" + json.dumps(entry).encode())
        self._note(entry)

    def _digest(self, picture: str) -> str:
        """Empty for one that cannot be read."""
        if (path := self._pictures / picture).is_file():
            with suppress(OSError), path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return ""
