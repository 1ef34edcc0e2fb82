"""A file on this machine, and the files that go with it."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mllama_gguf.loaders.sources.names import model_name, rank_projectors, shard_names


class Candidate(NamedTuple):
    """A file that may be a model's projector."""

    name: str
    own: bool  # Whether it was plainly meant for that model.
    fetch: Callable[[], "Source"] | None  # None if it is not worth a download.


@dataclass(frozen=True)
class Source:
    path: Path
    defaults: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # Keywords for generating.
    adapter: Path | None = field(default=None, kw_only=True)  # A LoRA that is part of the model.

    def shards(self) -> dict[str, Callable[[], "Source"]]:
        """The way to each shard of a split file. Their names come from this one's, never from its contents."""
        for path in links(self.path):
            if names := shard_names(path.name):
                return {name: partial(Source, path.with_name(name)) for name in names}
        return {}

    def projectors(self) -> list[Candidate]:
        """The likeliest first."""
        found: dict[Path, Candidate] = {}
        for path in links(self.path):
            names = [other.name for other in path.parent.iterdir()] if os.access(path.parent, os.R_OK) else []
            for name in rank_projectors(names, path.name):
                other, own = path.with_name(name), model_name(name) == model_name(path.name)
                found.setdefault(Path(os.path.realpath(other)), Candidate(name, own, partial(Source, other)))
        return sorted(found.values(), key=lambda candidate: not candidate.own)


def links(path: Path) -> Iterator[Path]:
    """The path of an existing file, then each that it leads through."""
    yield path
    while path.is_symlink():
        yield (path := path.parent / path.readlink())
