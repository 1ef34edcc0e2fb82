"""What the model is asked about each image."""

import re
from dataclasses import dataclass
from pathlib import Path

from mllama_gguf.errors import LimitError, warn_of_loss

PRESETS = {
    "caption": (
        "Describe this image in one detailed paragraph: its subject, setting, style, colors and lighting. "
        "Begin with the subject, and write nothing but the description."
    ),
    "tags": (
        "List up to 20 short tags for this image, separated by commas, with the most important first. "
        "Write nothing but the tags."
    ),
    "ocr": (
        "Transcribe all the text in this image exactly, in reading order, and keep its line breaks. "
        "Write nothing but that text."
    ),
}
MAX_TAGS_BYTES = 1 << 16

_VARIABLES = "name", "filename", "folder", "tags"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Template:
    text: str
    tags_extension: str = ".txt"

    def __post_init__(self) -> None:
        if unknown := [name for name in _PLACEHOLDER.findall(self.text) if name not in _VARIABLES]:
            known = ", ".join(f"{{{name}}}" for name in _VARIABLES)
            warn_of_loss(f"The prompt's {{{unknown[0]}}} stays as it is. The variables are {known}.")

    @property
    def reads_tags(self) -> bool:
        return "{tags}" in self.text

    def filled(self, image: Path) -> str:
        """In one pass, so that braces in a name or a tag are only text."""
        tags = self._tags(image.with_suffix(self.tags_extension)) if self.reads_tags else ""
        values = dict(zip(_VARIABLES, (image.stem, image.name, image.parent.name, tags), strict=True))
        text = _PLACEHOLDER.sub(lambda place: values.get(place[1], place[0]), self.text)
        return text.encode(errors="replace").decode()  # A file's name need not be Unicode.

    def _tags(self, path: Path) -> str:
        if not path.is_file():
            warn_of_loss(f"There is no file {path}, so its image gets an empty {{tags}}.")
            return ""
        if path.stat().st_size > MAX_TAGS_BYTES:
            raise LimitError(f"{path.name} is larger than the limit of {MAX_TAGS_BYTES >> 10} KiB for tags.")
        try:
            return path.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ValueError(f"{path.name} is not in UTF-8.") from None
