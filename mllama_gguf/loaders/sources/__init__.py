"""Finds the file that a source names: on the disk, in Ollama's store, or on the Hub."""

import errno
import functools
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import quote

from mllama_gguf.loaders.sources import hub, ollama
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.loaders.sources.hub import HubOptions, one_snapshot
from mllama_gguf.loaders.sources.local import Source
from mllama_gguf.loaders.sources.names import CONVERT_ADVICE, choose
from mllama_gguf.paths import typed_path

__all__ = ["HubOptions", "Source", "SourceLike", "in_repository", "one_snapshot", "open_folder", "resolve"]

SourceLike = str | os.PathLike[str]

DEMO = Path(__file__).parents[2] / "demo.gguf"

# org/repo, org/repo:Q4_K_M or org/repo/file.gguf. A first part such as `.`, `~` or `C:` does not match.
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?::[\w.-]+|/.+\.gguf)?", re.ASCII | re.IGNORECASE)
_FILE_IN_A_FOLDER = re.compile(r"[^/]+/(?:[^/:]+\.(?:gguf|ggml|bin|safetensors|pth?|json)|sha256-\w+)", re.IGNORECASE)
_OLLAMA_NAME = re.compile(r"llama(?:[\w-]|\.\d)*(?::(?:[\w-]|\.\d)+)?", re.IGNORECASE)
_OLLAMA_PAGE = re.compile(r"(?:https?://)?(?:www\.)?ollama\.(?:com|ai)/(?:library/)?([^?#]+?)/?(?:[?#].*)?")


def resolve(source: SourceLike, options: HubOptions, *, projector: bool = False) -> Source:
    """Of a source with several files, this takes the model, or its projector if that is asked for."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A source is a string or a path, got {type(source).__name__}.")
    path = typed_path(source)
    if os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a long URL.)
        return ollama.blob(path) or Source(path)
    if source == "demo":
        return Source(DEMO)
    if os.path.isdir(path):  # noqa: PTH112
        advice = f". {CONVERT_ADVICE}" if any(path.glob("*.safetensors")) else ""
        raise IsADirectoryError(errno.EISDIR, f"Expected a GGUF file, got a folder{advice}", str(source))

    hint = "A source is a GGUF file, 'demo', ollama:NAME, or a Hub repository or URL"
    if isinstance(source, str):
        if source.startswith("ollama:"):
            return ollama.find(source.removeprefix("ollama:"), projector=projector)
        if page := _OLLAMA_PAGE.fullmatch(source):
            raise ValueError(f"Nothing is downloaded from Ollama. Once it has pulled that, write ollama:{page[1]}")
        if hub.is_url(source):
            return hub.fetch(hub.parse_url(source), options, projector=projector)
        if _is_repository(source):
            try:
                return hub.fetch(hub.parse_name(source), options, projector=projector)
            except OSError as error:
                if ollama.has(source):
                    raise type(error)(f"{error} For the model in Ollama's store, write ollama:{source}") from error
                raise
        if ollama.has(source):
            hint = f"For the model in Ollama's store, write ollama:{source}"
        elif _OLLAMA_NAME.fullmatch(source):
            hint = f"For a model that Ollama has pulled, write ollama:{source}"
        elif _REPOSITORY.fullmatch(source) and not _FILE_IN_A_FOLDER.fullmatch(source):
            hint = f"If you mean the Hub, write hf://{source}"
    if path.exists():  # Or raises, for a folder that may not be entered.
        raise OSError(errno.EINVAL, "Expected a GGUF file, got a pipe or a device", str(source))
    raise FileNotFoundError(errno.ENOENT, f"No such file. {hint}", str(source))


def _is_repository(source: str) -> bool:
    """Whether it is written like one, and is not plainly a path."""
    if not _REPOSITORY.fullmatch(source) or _FILE_IN_A_FOLDER.fullmatch(source):
        return False
    return ":" in source or not Path(source.partition("/")[0]).is_dir()


def in_repository(repository: SourceLike, gguf_file: str | None, subfolder: str | None) -> SourceLike:
    """The source for the arguments of `from_pretrained`, whose repository may be a folder."""
    folder = typed_path(repository)
    if os.path.isdir(folder):  # noqa: PTH112
        folder /= subfolder or ""
        return folder / (gguf_file or choose([path.name for path in folder.iterdir()], None, str(folder)))
    if not gguf_file and not subfolder:
        return repository
    if not (address := _address(repository)):
        raise FileNotFoundError(errno.ENOENT, "No such folder. Give a folder, or org/repo on the Hub", str(repository))
    if address.names_a_file:
        raise ValueError(f"{repository} already names a file, so it takes no gguf_file or subfolder.")
    inside = address.joined(subfolder, gguf_file)
    return f"hf://models/{address.repo}@{quote(address.revision or 'main', safe='')}/{inside}"


def single_file(source: SourceLike, subfolder: str | None) -> SourceLike:
    """The source for the arguments of `from_single_file`. Beside a file, diffusers' `subfolder` is its config's."""
    if not subfolder or os.path.isfile(typed_path(source)) or str(source).lower().endswith(".gguf"):  # noqa: PTH113
        return source
    return in_repository(source, None, subfolder)


def open_folder(repository: SourceLike, subfolder: str | None, options: HubOptions) -> Folder | None:
    """None unless `repository` is a folder, or names one on the Hub."""
    local = typed_path(repository)
    if os.path.exists(local):  # noqa: PTH110
        local /= subfolder or ""
        names = [path.name for path in local.iterdir() if path.is_file()] if local.is_dir() else None
        return None if names is None else Folder(str(local), sorted(names), local.joinpath)
    address = _address(repository)
    if not address or address.names_a_file or not (hub.is_url(str(repository)) or _is_repository(str(repository))):
        return None
    remote, inside = hub.open_repository(address, options), address.joined(subfolder)
    names = [posixpath.basename(name) for name in remote.names if posixpath.dirname(name) == inside]
    fetch = functools.cache(lambda name: remote.download(address.joined(subfolder, name)).path)
    return Folder(f"{address.repo}/{inside}".rstrip("/"), names, fetch)


def _address(repository: SourceLike) -> hub.Address | None:
    if not isinstance(repository, str) or _OLLAMA_PAGE.fullmatch(repository):
        return None
    if hub.is_url(repository):
        return hub.parse_url(repository)
    return hub.parse_name(repository) if _REPOSITORY.fullmatch(repository) else None
