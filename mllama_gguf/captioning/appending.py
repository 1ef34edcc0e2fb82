"""Captions that are added to the end of files that people already have, such as those of a tagger."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from mllama_gguf.captioning.images import Found
from mllama_gguf.captioning.outcome import Outcome, cause
from mllama_gguf.captioning.prompts import MAX_TAGS_BYTES
from mllama_gguf.captioning.text_files import TextFiles
from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.paths import naming, real_path
from mllama_gguf.staging import replacing

RECORD_VERSION = 1


class AppendedFiles(TextFiles):
    """A hidden file of JSON Lines records each file's digest before it is added to.

    A file that differs from that has its addition, so a kill at any point neither loses nor repeats one.
    """

    def __init__(
        self, folder: Path, images: Path, extension: str, prompt: str, *, as_tags: bool, one_line: bool
    ) -> None:
        """Each `prompt` adds to a file once."""
        super().__init__(folder, images, extension, None, overwrite=True)
        self._record, self._prompt = folder / ".captions.appended", _digest(os.fsencode(prompt))
        self._as_tags, self._one_line = as_tags, one_line
        self._before: dict[str, str] = {}
        with suppress(FileNotFoundError), self._record.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A kill cut it short, before its file was changed.
                    match json.loads(line):
                        case {"version": 1, "caption": str(caption), "prompt": self._prompt, "before": str(before)}:
                            self._before[caption] = before

    def has(self, name: str) -> bool:
        if self.place(name) not in self._before or not self.exists(name):
            return False
        with suppress(OSError, InputError):
            return _digest(self._content(name)) != self._before[self.place(name)]
        return True

    def write(self, outcome: Outcome) -> bool:
        old, place = self._content(outcome.name), self.place(outcome.name)
        new = self._joined(old.decode(), outcome.text).encode(errors="replace")
        before = _digest(old) if new != old else ""  # With nothing to add, it is done as it is.
        line = json.dumps({"version": RECORD_VERSION, "caption": place, "prompt": self._prompt, "before": before})
        with replacing(real_path(self._path(outcome.name))) as file:
            file.write(new)
            with naming(self._record), self._record.open("ab") as record:
                record.write(b"\n" + line.encode())
                record.flush()
                os.fsync(record.fileno())
            if self._ledger:
                self._ledger.add(place, outcome.name)
        self._before[place] = before
        return True

    def clash(self, image: Found) -> str | None:
        if (why := super().clash(image)) or self.has(image.name):
            return why
        try:
            self._content(image.name)
        except (OSError, InputError) as error:
            return cause(error, self._folder / image.name)
        return None

    def _content(self, name: str) -> bytes:
        if not self.exists(name):
            return b""
        if not (path := self._path(name)).is_file():
            raise InputError(f"{path.name} is not a regular file.")
        if path.stat().st_size > MAX_TAGS_BYTES:
            raise LimitError(f"{path.name} is larger than the limit of {MAX_TAGS_BYTES >> 10} KiB for adding to.")
        try:
            return path.read_bytes().decode().encode()
        except UnicodeDecodeError:
            raise InputError(f"{path.name} is not in UTF-8, so nothing can be added to it.") from None

    def _joined(self, old: str, text: str) -> str:
        kept, line_end = old.rstrip(), "\r\n" if "\r\n" in old else "\n"
        if self._as_tags:
            known = {_tag(each) for line in kept.splitlines() for each in line.split(",")} | {""}
            new = {_tag(each): each.strip(" .") for each in text.split(",") if _tag(each) not in known}
            text = ", ".join(new.values())
        if not text:
            return old
        if not kept.strip("\ufeff"):
            return f"{kept}{text}{line_end}"
        gap = line_end if not self._one_line else " " if kept.endswith((",", ".", "!", "?", ";")) else ", "
        return f"{kept}{gap}{text}{line_end}"


def _tag(text: str) -> str:
    """Taggers write `long_hair` for "long hair"."""
    return text.strip("\ufeff \t.").replace("_", " ").casefold()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
