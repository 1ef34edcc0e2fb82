"""Captions that are added to the end of files that people already have, such as those of a tagger."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mllama_gguf.apps.captioning.captioner import Task
from mllama_gguf.apps.captioning.images import Found
from mllama_gguf.apps.captioning.outcome import Outcome, cause
from mllama_gguf.apps.captioning.prompts import MAX_TAGS_BYTES
from mllama_gguf.apps.captioning.records import Records
from mllama_gguf.apps.captioning.text_files import TextFiles
from mllama_gguf.errors import InputError, LimitError
from mllama_gguf.loaders.atomic import lock_beside, replacing, sweep
from mllama_gguf.paths import real_path

_RECORD = ".captions.appended"
_LOCK_SECONDS = 60
_ARTICLE = re.compile(r"\b(?:an?|the) ", re.IGNORECASE)


class AppendedFiles(TextFiles):
    """A hidden file of JSON Lines in each directory records every addition before it is made.

    A file is done while it holds that text, so a kill at any point neither loses nor repeats one. Runs take turns
    at a directory, and each reads the file and the record anew in its turn.
    """

    def __init__(self, folder: Path, extension: str, task: Task, *, as_tags: bool) -> None:
        super().__init__(folder, task.folder, extension, None, overwrite=True)
        given = task.prefix, task.beginning, task.suffix
        self._request = hashlib.sha256(json.dumps([task.template.text, task.system, *given]).encode()).hexdigest()
        self._given_tags = tuple(filter(None, map(str.strip, ",".join(given).split(","))))
        self._as_tags, self._one_line = as_tags, task.one_line
        self._additions = functools.lru_cache(maxsize=8)(lambda directory: Records(directory / _RECORD, self._added))
        self._sweep_once = functools.cache(sweep)

    def _added(self, record: Mapping[str, Any]) -> str | None:
        """The text, if this request gave it."""
        text = record.get("text")
        return text if record.get("request") == self._request and isinstance(text, str) else None

    def has(self, name: str) -> bool:
        path = self._path(name)
        if not self.exists(name) or (text := self._additions(path.parent).get(path.name)) is None:
            return False
        with suppress(OSError, InputError):
            return self._holds(self._content(name), text)
        return True  # The addition may have taken it over the limit.

    def write(self, outcome: Outcome) -> bool:
        name, text = outcome.name, outcome.text.encode(errors="replace").decode()
        target = real_path(path := self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self._sweep_once(target.parent)  # A link may lead out of the folder.
        with lock_beside(target.with_name(_RECORD), _LOCK_SECONDS) as held:
            if not held:
                raise OSError(f"Another run has held {target.parent} for {_LOCK_SECONDS} s. Resume or end that run.")
            if why := self.conflict(Found(name, [])):
                raise InputError(why)
            if self.has(name):
                return False
            with replacing(target) as file:
                file.write(self._joined(self._content(name), text).encode())
                self._additions(path.parent).add(path.name, {"request": self._request, "text": text}, sync=True)
                if self._ledger:
                    self._ledger.add(self.place(name), name)
        return True

    def conflict(self, image: Found) -> str | None:
        try:
            if (why := super().conflict(image)) or self.has(image.name):
                return why
            self._check_can_add(image.name)
        except (OSError, InputError) as error:
            return cause(error, self._folder / image.name)
        return None

    def _check_can_add(self, name: str) -> None:
        """Replacing a file does not ask for its permission."""
        if (path := self._path(name)).is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise InputError(f"{path.name} is read-only, so nothing can be added to it.")
        self._content(name)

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
        is_set_off = kept.endswith(",") or (not self._as_tags and _is_prose(kept.splitlines()[-1]))
        gap = line_end if not self._one_line else " " if is_set_off else ", "
        return f"{kept}{gap}{text}{line_end}"


def _is_prose(line: str) -> bool:
    """A last mark alone does not tell, since tags have them too: "c.c.", "love live!", "super mario bros."."""
    phrases = line.lstrip("\ufeff").split(",")
    is_wordy = len(line.split()) >= 3 * len(phrases)
    return line.endswith((".", "!", "?")) and is_wordy and bool(phrases[0][:1].isupper() or _ARTICLE.search(line))


def _tags(text: str) -> set[str]:
    """The end of a sentence separates them too, since a file may hold both."""
    return set(map(_tag, re.split(r"[,\r\n]|(?<=[.!?;])\s", text))) - {""}


def _tag(text: str) -> str:
    """Taggers write `long_hair` for "long hair"."""
    return text.strip("\ufeff \t.").replace("_", " ").casefold()
