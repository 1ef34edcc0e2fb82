"""The keywords that say which files to read, and how."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from mllama_gguf.loaders.sources import HubOptions, SourceLike


@dataclass(frozen=True)
class FileOptions:
    projector: SourceLike | Literal[False] | None = None
    layout: str | None = None
    disable_mmap: bool = False
    hub: HubOptions = field(default_factory=HubOptions)

    @classmethod
    def parse(cls, **options: Any) -> Self:
        """From flat keywords. As in diffusers, the Hub's concern downloads and have no effect on a local file."""
        hub = HubOptions(**{each.name: options.pop(each.name) for each in fields(HubOptions) if each.name in options})
        if unknown := [name for name in options if name not in ("projector", "layout", "disable_mmap")]:
            raise TypeError(f"Loading a GGUF model got an unexpected keyword argument {unknown[0]!r}")
        return cls(**options, hub=hub)
