"""Files on the Hugging Face Hub, fetched by `huggingface_hub` into its cache."""

import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import parse_qs

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.sources.local import Candidate, Source
from mllama_gguf.loaders.sources.names import choose, model_name, rank_projectors, shard_names

_URL = re.compile(r"[a-z][a-z0-9]+://|(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_LOG_IN = "log in with `hf auth login`, set HF_TOKEN, or pass token="
_PAUSES = 0.5, 2, 5  # Seconds before each new try of a listing, when the Hub is busy.
_BUSY = 408, 429, 500, 502, 503, 504
_COMMITS = ContextVar[dict[tuple[str, str], str] | None]("commits", default=None)  # By repository and revision.


class _NotFetched(FileNotFoundError, ConnectionError):
    """The cache lacks a file, and the Hub does not give it."""


@contextmanager
def one_snapshot() -> Iterator[None]:
    """Within this, all of a repository's files come from the commit of the first, whatever is pushed meanwhile."""
    token = _COMMITS.set({} if (outer := _COMMITS.get()) is None else outer)
    try:
        yield
    finally:
        _COMMITS.reset(token)


@dataclass(frozen=True)
class HubOptions:
    """diffusers' keywords for downloads."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    path: str = ""  # Of a file or a folder.
    tag: str | None = None  # A quantization.

    @property
    def names_a_file(self) -> bool:
        return bool(self.tag) or self.path.lower().endswith(".gguf")

    def joined(self, *parts: str | None) -> str:
        return "/".join(part.strip("/") for part in (self.path, *parts) if part)


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def parse_name(source: str) -> Address:
    """org/repo, org/repo:TAG or org/repo/file.gguf."""
    org, name, *path = source.split("/")
    name, _, tag = name.partition(":")
    validate_repo_id(f"{org}/{name}")
    return Address(f"{org}/{name}", path="/".join(path), tag=tag)


def parse_url(source: str) -> Address:
    """The library's parser, with the forms that it lacks: `www.`, Ollama's `:TAG`, and a file's viewer."""
    url = re.sub(r"^(https?://)?www\.", r"\1", source.strip(), flags=re.IGNORECASE)
    url, tag = match.groups() if (match := re.fullmatch(r"([^?#]*/[\w.-]+/[\w.-]+):([\w.-]+)", url)) else (url, None)
    url = re.sub(r"^(?:https?://)?(?:huggingface|hf)\.co/(?=[^/]+/[^/]+/[^/]+\.gguf$)", "hf://", url)
    try:
        uri = huggingface_hub.parse_hf_uri(url, endpoint=constants.ENDPOINT)
    except errors.HfUriError as error:
        raise ValueError(
            f"{source} is not the URL of a repository or a file on the Hub ({constants.ENDPOINT}). "
            "Download the file and give its path, or set HF_ENDPOINT for a mirror."
        ) from error
    if uri.type != "model":
        raise ValueError(f"{source} is a {uri.type} on the Hub, not a model.")
    viewed = parse_qs(url.partition("#")[0].partition("?")[2]).get("show_file_info", [uri.path_in_repo])[0]
    return Address(uri.id, uri.revision, viewed, tag)


class Repository:
    def __init__(self, repo: str, options: HubOptions) -> None:
        self.repo, self.options = repo, options
        self.offline = options.local_files_only or huggingface_hub.is_offline_mode()
        self.failure: OSError | None = None  # Why it went offline, if that was not asked for.
        self._commits = {} if (shared := _COMMITS.get()) is None else shared
        self._key = repo, options.revision or "main"
        self._listed_commit: str | None = None

    @property
    def _revision(self) -> str | None:
        """The first download goes by the revision's name, which the cache then records for offline use."""
        return self._commits.get(self._key, self.options.revision)

    def __str__(self) -> str:
        name = self.repo + (f" at {self.options.revision}" if self.options.revision else "")
        return f"The cached copy of {name}" if self.offline else name

    @cached_property
    def names(self) -> list[str]:
        """Its files, or the cached ones where the Hub cannot be asked."""
        if self.offline:
            return self._cached_names()
        try:
            with self._explained("its list of files"):
                info = self._info()
            self._listed_commit = info.sha
            return [file.rfilename for file in info.siblings or [] if _stays_inside(file.rfilename)]
        except OSError as error:
            if self.options.force_download or not (cached := self._cached_names()):
                raise
            warn_of_loss(f"{error} Using the files in the cache.")
            self.offline, self.failure = True, error
            return cached

    def _info(self) -> huggingface_hub.ModelInfo:
        """Not `list_repo_files`, which has no timeout and keeps retrying when there is no network."""
        api, pauses = huggingface_hub.HfApi(token=self.options.token), iter(_PAUSES)
        while True:
            try:
                return api.model_info(self.repo, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except (errors.HfHubHTTPError, httpx.ReadError, httpx.RemoteProtocolError) as error:
                busy = not isinstance(error, errors.HfHubHTTPError) or error.response.status_code in _BUSY
                if not busy or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)
            except (json.JSONDecodeError, UnicodeDecodeError, TypeError, KeyError):
                raise ConnectionError(
                    f"Something other than the Hub, such as a proxy's page, answered for {self.repo}."
                ) from None

    def download(self, name: str) -> "HubFile":
        if not _stays_inside(name):
            raise ValueError(f"{name!r} is not the name of a file inside a repository.")
        with self._explained(name):
            path = huggingface_hub.hf_hub_download(
                self.repo,
                name,
                revision=self._revision,
                token=self.options.token,
                cache_dir=self._cache_dir,
                local_files_only=self.offline,
                force_download=self.options.force_download,
                library_name="mllama-gguf",
            )
        commit = self._commits.setdefault(self._key, Path(path).parents[name.count("/")].name)
        if self._listed_commit not in (None, commit):  # A push came between the listing and this.
            self.__dict__.pop("names", None)
        return HubFile(Path(path), self, name)

    @property
    def _cache_dir(self) -> Path | None:
        return None if self.options.cache_dir is None else Path(self.options.cache_dir)

    def _cached_names(self) -> list[str]:
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.repo,
                revision=self._revision,
                cache_dir=self._cache_dir,
                local_files_only=True,
                allow_patterns=[],  # No file has to be there.
            )
        except errors.LocalEntryNotFoundError:
            return []
        return [path.relative_to(snapshot).as_posix() for path in Path(snapshot).rglob("*") if path.is_file()]

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """The library's errors, as one line each."""
        try:
            yield
        except errors.GatedRepoError as error:
            page = f"{constants.ENDPOINT}/{self.repo}"
            raise PermissionError(f"{self.repo} is gated. Ask for access at {page}, then {_LOG_IN}.") from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.repo} was not found on the Hub, or on this machine. If it is private, {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.repo} has no revision {self.options.revision}.") from error
        except errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(f"{self} has no file {what}.") from error
        except errors.LocalEntryNotFoundError as error:
            missing = f"{what} of {self.repo} is not in the cache, and"
            if self.offline and not self.failure:
                raise FileNotFoundError(f"{missing} downloads are turned off.") from error
            raise self._refusal(error.__cause__) or _NotFetched(
                f"{missing} the Hub does not give it ({_brief(self.failure or error)})."
            ) from error
        except httpx.HTTPError as error:
            raise self._refusal(error) or ConnectionError(
                f"Cannot get {what} from {self.repo} on the Hub ({_brief(error)})."
            ) from error

    def _refusal(self, error: BaseException | None) -> PermissionError | None:
        if not isinstance(error, errors.HfHubHTTPError):
            return None
        if isinstance(error, errors.DisabledRepoError) or error.response.status_code == 403:
            reason = error.server_message or error.response.headers.get("X-Error-Message") or "It gave no reason"
            return PermissionError(f"The Hub refused access to {self.repo}: {reason.rstrip('.'):.500}.")
        if error.response.status_code == 401:
            return PermissionError(f"The Hub refused the token for {self.repo}. With a valid one, {_LOG_IN}.")
        return None


@dataclass(frozen=True)
class HubFile(Source):
    repository: Repository
    name: str

    def shards(self) -> dict[str, Callable[[], Source]]:
        names = shard_names(self.name)
        return {posixpath.basename(name): partial(self.repository.download, name) for name in names}

    def projectors(self) -> list[Candidate]:
        """Only the likeliest is downloaded."""
        download, own = self.repository.download, model_name(self.name)
        names = rank_projectors(self.repository.names, self.name)
        if not names and self.repository.failure:  # The repository may well have one.
            raise ConnectionError(str(self.repository.failure)) from self.repository.failure
        return [
            Candidate(name, model_name(name) == own, None if index else partial(download, name))
            for index, name in enumerate(names)
        ]


def open_repository(address: Address, options: HubOptions) -> Repository:
    # A copied URL nearly always says "main", which gives way to `revision=`.
    if options.revision and address.revision not in (None, "main", options.revision):
        raise ValueError(f"The URL has the revision {address.revision}, but revision={options.revision!r}. Give one.")
    return Repository(address.repo, replace(options, revision=options.revision or address.revision))


def fetch(address: Address, options: HubOptions, *, projector: bool) -> HubFile:
    """Download the file at `address`, or the one that is meant of those under it."""
    # `revision=` is about the model.
    repository = open_repository(address, replace(options, revision=None) if projector else options)
    if address.path.lower().endswith(".gguf"):
        return repository.download(address.path)

    names = repository.names
    if address.path in names:
        raise ValueError(f"{address.path} in {address.repo} is not a .gguf file.")
    if not names and repository.offline:
        raise FileNotFoundError(f"{address.repo} is not in the cache, and downloads are turned off.")
    folder = posixpath.join(address.path, "")
    inside = [name for name in names if name.startswith(folder)]
    where = f"{repository}, under {folder}," if folder else str(repository)
    return repository.download(choose(inside, address.tag, where, projector=projector))


def _stays_inside(name: str) -> bool:
    return not re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]|^\w:", name)


def _brief(error: BaseException) -> str:
    """The first line of the first cause."""
    return _brief(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0] or repr(error)
