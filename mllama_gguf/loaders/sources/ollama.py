"""Models in Ollama's store, which is only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, and each layer is the file `blobs/sha256-HEX`.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mllama_gguf.errors import GGUFError, warn_of_loss
from mllama_gguf.loaders.header import read_key
from mllama_gguf.loaders.sources.local import Candidate, Source, links
from mllama_gguf.paths import typed_path

MAX_TEXT_BYTES = 1 << 22  # Of a manifest, parameters or a system message.

_SYSTEM_STORE = Path("/usr/share/ollama/.ollama/models")
_DEFAULT_PARTS = ("registry.ollama.ai", "library")
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
# Ollama's parameters under the pipeline's names, and those that would change an answer but have no counterpart.
_PARAMETERS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "num_predict": "max_new_tokens",
}
_UNSUPPORTED = {"mirostat": 0, "seed": -1, "typical_p": 1}  # With the value, beside 0, that turns each off.


@dataclass(frozen=True)
class OllamaModel(Source):
    projector: Path | None

    def projectors(self) -> list[Candidate]:
        path = self.projector
        return [] if path is None else [Candidate(path.name, True, lambda: Source(_present(path)))]


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path, self._blobs = path, path.parents[4] / "blobs"
        layers = _read_json(path).get("layers")
        if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
            raise GGUFError(f"{path}: this manifest has no list of layers.")
        self._layers = layers

    def blob(self, kind: str) -> Path | None:
        return next(self.blobs(kind), None)

    def blobs(self, kind: str) -> Iterator[Path]:
        for digest in (layer.get("digest") for layer in self._layers if layer.get("mediaType") == _MEDIA_TYPE + kind):
            if not (match := _DIGEST.fullmatch(str(digest))):
                raise GGUFError(f"{self.path}: {digest!r:.100} is not a SHA-256 digest.")
            yield self._blobs / f"sha256-{match[1]}"

    def defaults(self) -> dict[str, Any]:
        stored = _read_json(_present(path)) if (path := self.blob("params")) else {}
        defaults = {ours: stored[name] for name, ours in _PARAMETERS.items() if stored.get(name) is not None}
        if path := self.blob("system"):
            defaults["system"] = _read_text(_present(path))
        ignored = [name for name, off in _UNSUPPORTED.items() if stored.get(name) not in (None, 0, off)]
        if ignored := ignored + ["MESSAGE"] * bool(self.blob("messages")):
            warn_of_loss(f"ollama:{_short_name(self.path)} has settings that are not applied: {', '.join(ignored)}.")
        return defaults


def has(name: str) -> bool:
    return _manifest_of(name) is not None


def find(name: str, *, projector: bool) -> Source:
    if not (path := _manifest_of(name)):
        raise FileNotFoundError(_not_found(name))
    manifest = Manifest(path)
    if not (file := manifest.blob(kind := "projector" if projector else "model")):
        raise GGUFError(f"{path}: ollama:{name} has no {kind} file on this machine.")
    if projector:
        return Source(_present(file))
    if len(adapters := list(map(_present, manifest.blobs("adapter")))) > 1:
        raise GGUFError(f"{path}: ollama:{name} has several LoRA adapters, and only one is supported.")
    adapter = adapters[0] if adapters else None
    return OllamaModel(_present(file), manifest.blob("projector"), defaults=manifest.defaults(), adapter=adapter)


def blob(path: Path) -> Source | None:
    """For the path of a model's blob: that file, with the projector that a manifest gives it."""
    for target in filter(lambda link: _DIGEST.fullmatch(link.name), links(path)):
        for manifest in _readable(_manifests(target.absolute().parent.parent)):
            with suppress(GGUFError):
                if manifest.blob("model") == target.absolute() and (projector := manifest.blob("projector")):
                    return OllamaModel(path, projector)
    return None


def _manifest_of(name: str) -> Path | None:
    """`[[HOST/]NAMESPACE/]MODEL[:TAG]`, in any case. It is compared with what is there, and never made a path."""
    *place, last = name.lower().removeprefix("//").split("/")
    model, _, tag = last.partition(":")
    wanted = [*_DEFAULT_PARTS[: max(2 - len(place), 0)], *place, model, tag or "latest"]
    return next((path for path in _manifests(*_stores()) if [part.lower() for part in path.parts[-4:]] == wanted), None)


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip(" \"'"):
        return [typed_path(chosen)]
    return [Path.home() / ".ollama" / "models", *[_SYSTEM_STORE] * (sys.platform == "linux")]


def _manifests(*stores: Path) -> list[Path]:
    paths = []
    for store in stores:
        with suppress(PermissionError):
            paths += sorted(path for path in (store / "manifests").glob("*/*/*/*") if path.is_file())
    return paths


def _readable(paths: list[Path]) -> Iterator[Manifest]:
    for path in paths:
        with suppress(GGUFError, OSError):
            yield Manifest(path)


def _short_name(manifest: Path) -> str:
    *parts, tag = manifest.parts[-4:]
    for default in _DEFAULT_PARTS:
        if parts[0] != default:
            break
        del parts[0]
    return f"{'/'.join(parts)}:{tag}"


def _not_found(name: str) -> str:
    found = []
    for manifest in _readable(_manifests(*_stores())):
        with suppress(GGUFError, OSError):
            if path := manifest.blob("model"):
                with path.open("rb") as file:
                    if read_key(file, "general.architecture") == "mllama":
                        found.append(f"ollama:{_short_name(manifest.path)}")
    places = " or ".join(f"{store}{' (which you may not read)' if _is_closed(store) else ''}" for store in _stores())
    advice = f"MLlama models there: {', '.join(found)}" if found else "No MLlama model is there"
    return f"Ollama has no model {name!r} in {places}. {advice}. Set OLLAMA_MODELS if the store is elsewhere."


def _is_closed(store: Path) -> bool:
    try:
        next(store.iterdir(), None)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _present(blob: Path) -> Path:
    if not blob.is_file():
        raise FileNotFoundError(f"Ollama's store lacks the file {blob}. Pull the model again.")
    return blob


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise GGUFError(f"{path}: this is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for Ollama's settings.")
    return data.decode(errors="replace")


def _read_json(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise GGUFError(f"{path}: this part of Ollama's store is damaged: it is not a JSON object.")
