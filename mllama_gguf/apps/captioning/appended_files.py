"""Captions that are added to the end of files that people already have, such as those of a tagger."""

import functools
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from mllama_gguf.apps.captioning.captioner import Task
from mllama_gguf.apps.captioning.images import Found
from mllama_gguf.apps.captioning.ledger import append_record, read_records
from mllama_gguf.apps.captioning.outcome import Outcome, cause
from mllama_gguf.apps.captioning.prompts import MAX_TAGS_BYTES
from mllama_gguf.apps.captioning.text_files import TextFiles
from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.loaders.atomic import replacing
from mllama_gguf.paths import real_path

_RECORD = ".captions.appended"


class AppendedFiles(TextFiles):
    """A hidden file of JSON Lines in each directory records every addition before it is made.

    A file is done while it holds that text, so a kill at any point neither loses nor repeats one.
    """

    def __init__(self, folder: Path, extension: str, task: Task, *, as_tags: bool) -> None:
        super().__init__(folder, task.folder, extension, None, overwrite=True)
        given = task.prefix, task.beginning, task.suffix
        self._request = hashlib.sha256(json.dumps([task.template.text, task.system, *given]).encode()).hexdigest()
        self._given_tags = tuple(filter(None, map(str.strip, ",".join(given).split(","))))
        self._as_tags, self._one_line = as_tags, task.one_line
        self._additions = functools.lru_cache(maxsize=8)(self._read_record)

    def _read_record(self, directory: Path) -> dict[str, str]:
        """By a file's name, the text that this request last gave it."""
        additions = {}
        with suppress(NotADirectoryError):
            for record in read_records(directory / _RECORD):
                if record.get("request") == self._request and isinstance(record.get("text"), str):
                    additions[record["caption"]] = record["text"]
        return additions

    def has(self, name: str) -> bool:
        path = self._path(name)
        if not self.exists(name) or (text := self._additions(path.parent).get(path.name)) is None:
            return False
        with suppress(OSError, InputError):
            return self._holds(self._content(name), text)
        return True  # The addition may have taken it over the limit.

    def write(self, outcome: Outcome) -> bool:
        path, text = self._path(outcome.name), outcome.text.encode(errors="replace").decode()
        new = self._joined(self._writable_content(outcome.name), text)
        with replacing(real_path(path)) as file:
            file.write(new.encode())
            append_record(path.with_name(_RECORD), path.name, {"request": self._request, "text": text}, sync=True)
            if self._ledger:
                self._ledger.add(self.place(outcome.name), outcome.name)
        self._additions(path.parent)[path.name] = text
        return True

    def conflict(self, image: Found) -> str | None:
        try:
            if (why := super().conflict(image)) or self.has(image.name):
                return why
            self._writable_content(image.name)
        except (OSError, InputError) as error:
            return cause(error, self._folder / image.name)
        return None

    def _writable_content(self, name: str) -> str:
        """Replacing a file does not ask for its permission."""
        if (path := self._path(name)).is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise InputError(f"{path.name} is read-only, so nothing can be added to it.")
        return self._content(name)

    def _content(self, name: str) -> str:
        if not self.exists(name):
            return ""
        if not (path := self._path(name)).is_file():
            raise InputError(f"{path.name} is not a regular file.")
        if path.stat().st_size > MAX_TAGS_BYTES:
            raise LimitError(f"{path.name} is larger than the limit of {MAX_TAGS_BYTES >> 10} KiB for adding to.")
        try:
            return path.read_bytes().decode()
        except UnicodeDecodeError:
            raise InputError(f"{path.name} is not in UTF-8, so nothing can be added to it.") from None

    def _holds(self, content: str, text: str) -> bool:
        """Neither "redhead" nor "red hair" holds "red"."""
        if self._as_tags:
            return _tags(text) <= _tags(content)
        words, end = r"\s+".join(map(re.escape, text.split())), r"(?! *\w)" * text.rstrip()[-1:].isalnum()
        return re.search(rf"(?<!\w){words}{end}", content) is not None

    def _joined(self, old: str, text: str) -> str:
        if self._holds(old, text):
            return old
        kept, line_end = old.rstrip(), "\r\n" if "\r\n" in old else "\n"
        if self._as_tags:
            known = _tags(kept)
            new = {_tag(each): each.strip() for each in text.split(",") if not _tags(each) <= known}
            # The model ends its list with a full stop. One that a flag gave stays.
            text = ", ".join(each if each.endswith(self._given_tags) else each.rstrip(" .") for each in new.values())
        if not kept.strip("\ufeff"):
            return f"{kept}{text}{line_end}"
        gap = line_end if not self._one_line else " " if kept.endswith((",", ".", "!", "?", ";")) else ", "
        return f"{kept}{gap}{text}{line_end}"


def _tags(text: str) -> set[str]:
    """The end of a sentence separates them too, since no comma is put after one."""
    return set(map(_tag, re.split(r"[,\r\n]|(?<=[.!?;])\s", text))) - {""}


def _tag(text: str) -> str:
    """Taggers write `long_hair` for "long hair"."""
    return text.strip("\ufeff \t.").replace("_", " ").casefold()
