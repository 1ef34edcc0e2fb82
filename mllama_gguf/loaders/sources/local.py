"""A file on this machine, and the files that go with it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mllama_gguf.loaders.sources.names import model_name, rank_projectors


@dataclass(frozen=True)
class Source:
    path: Path
    defaults: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # Keywords for generating.

    def beside(self, name: str) -> "Source":
        """Another shard."""
        return Source(self.path.with_name(name))

    def own_projector(self) -> "Source | None":
        """The projector that was plainly meant for this model."""
        own = model_name(self.path.name)
        return next((other for other in self.other_projectors() if own and model_name(other.path.name) == own), None)

    def other_projectors(self) -> list["Source"]:
        """Any that might fit, the likeliest first. A link is looked beside, and then its target."""
        found: dict[Path, Source] = {}
        for path in self.path, self.path.resolve():
            names = [other.name for other in path.parent.iterdir()] if os.access(path.parent, os.R_OK) else []
            for name in rank_projectors(names, path.name):
                found.setdefault(path.with_name(name).resolve(), Source(path.with_name(name)))
        return list(found.values())
