"""Finds the file that a source names: on the disk, in Ollama's store, or on the Hub."""

import errno
import os
import re
from pathlib import Path

from mllama_gguf.loaders.sources import hub, ollama
from mllama_gguf.loaders.sources.hub import HubOptions
from mllama_gguf.loaders.sources.local import Source
from mllama_gguf.loaders.sources.names import choose

__all__ = ["HubOptions", "Source", "SourceLike", "in_repository", "resolve"]

SourceLike = str | os.PathLike[str]

DEMO = Path(__file__).parents[2] / "demo.gguf"

# org/repo, org/repo:Q4_K_M or org/repo/file.gguf. A first part such as `.`, `~` or `C:` does not match.
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:(?<!\.gguf)(?::[\w.-]+)?|/.+\.gguf)", re.ASCII | re.IGNORECASE)


def resolve(source: SourceLike, options: HubOptions, *, projector: bool = False) -> Source:
    """Of a source with several files, this takes the model, or its projector if that is asked for."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A source is a string or a path, got {type(source).__name__}.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user.)
    if os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a long URL.)
        return ollama.blob(path) or Source(path)
    if source == "demo":
        return Source(DEMO)
    if os.path.isdir(path):  # noqa: PTH112
        raise IsADirectoryError(errno.EISDIR, "Expected a GGUF file, got a folder", str(source))

    hint = "A source is a GGUF file, 'demo', ollama:NAME, or a Hub repository or URL"
    if isinstance(source, str):
        if source.startswith("ollama:"):
            return ollama.find(source.removeprefix("ollama:"), projector=projector)
        if hub.is_url(source):
            return hub.fetch(hub.parse_url(source), options, projector=projector)
        if _REPOSITORY.fullmatch(source):
            if ":" in source or not Path(path.parts[0]).is_dir():
                return hub.fetch(hub.parse_name(source), options, projector=projector)
            hint = f"If you mean the Hub, write hf://{source}"
    if path.exists():  # Or raises, for a folder that may not be entered.
        raise OSError(errno.EINVAL, "Expected a GGUF file, got a pipe or a device", str(source))
    raise FileNotFoundError(errno.ENOENT, f"No such file. {hint}", str(source))


def in_repository(repository: SourceLike, gguf_file: str | None, subfolder: str | None) -> SourceLike:
    """The source for the arguments of `from_pretrained`, whose repository may be a folder."""
    folder = Path(repository).expanduser()
    if folder.is_dir():
        folder /= subfolder or ""
        return folder / (gguf_file or choose([path.name for path in folder.iterdir()], None, str(folder)))
    inside = "/".join(part.strip("/") for part in (subfolder, gguf_file) if part)
    if not inside:
        return repository
    if not isinstance(repository, str) or not _REPOSITORY.fullmatch(repository):
        raise FileNotFoundError(errno.ENOENT, "No such folder. Give a folder, or org/repo on the Hub", str(repository))
    return f"hf://models/{repository}/{inside}"
