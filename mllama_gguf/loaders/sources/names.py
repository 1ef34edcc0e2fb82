"""What the names of GGUF files say: their quantization, their shard, and whether they are projectors."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

CONVERT_ADVICE = "Make one of its safetensors with `mllama-gguf convert SOURCE OUT.gguf --type Q4_K_M`"
SAVED = "diffusion_pytorch_model"  # The stem of what `save_pretrained` writes.

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE | re.ASCII)
_PROJECTOR = re.compile(r"mmproj|projector", re.IGNORECASE)
# Heads for speculative decoding, and importance matrices. A model that includes such a head has "MTP" in capitals.
_SIDECAR = re.compile(r"(?<![A-Za-z0-9])(?:mtp|eagle3|dflash|dspark)-|^imatrix")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]{1,3})*|b?fp?(?:16|32)|(?:mx|nv)fp4)(?![a-z0-9])", re.IGNORECASE
)
# With none asked for: Q4_K_M as in Ollama and llama.cpp, or else the nearest by bits, and then by these endings.
_BITS = ("4", "5", "6", "8", "3", "2", "16", "1", "32")
_ENDINGS = ("K_M", "K_S", "K", "K_L", "K_XL", "M", "XS", "NL", "S", "0", "1")
_FOR_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")

_Rank = tuple[int, int, str]


def shard_names(name: str) -> list[str]:
    """The names of all the shards that `name` is one of, if it is one."""
    if not (match := _SHARD.search(name)) or not 0 < int(match[1]) <= int(match[2]):
        return []
    return [_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def is_saved_file(name: str) -> bool:
    return _SHARD.sub("", PurePosixPath(name).name) == f"{SAVED}.gguf"


def model_name(name: str) -> str:
    """What a model's files have in common, whatever their kind and quantization."""
    stem = _SHARD.sub("", PurePosixPath(name).name).lower().removesuffix(".gguf")
    return re.sub(r"[\W_]", "", _QUANTIZATION.sub("", _PROJECTOR.sub("", stem)))


def choose(names: Iterable[str], tag: str | None, where: str, *, projector: bool = False) -> str:
    """The one file that `tag` means: a quantization or a file's name. With no tag, the usual quantization."""
    names = list(names)
    files, kind = _of_kind(names, projector=projector), "projector" if projector else "GGUF model"
    if not files:
        advice = f" {CONVERT_ADVICE}." * (not projector and any(name.endswith(".safetensors") for name in names))
        raise FileNotFoundError(f"{where} has no {kind}.{advice}")
    named = [name for name in files if _plain(tag or "") == _plain(PurePosixPath(name).name)]
    files = named or [name for name in files if not _SIDECAR.search(PurePosixPath(name).name)] or files
    if tag and tag != "latest":
        matches = named or [name for name in files if _plain(tag) == _quantization(name)]
        ending = re.compile(rf"[-._]{re.escape(tag)}\.gguf$", re.IGNORECASE)  # Such as UD-Q4_K_XL.
        matches = matches or [name for name in files if ending.search(_SHARD.sub("", name))]
        if not matches:
            raise FileNotFoundError(f"{where} has no {kind} in {tag}. It has: {_listing(files)}.")
    else:
        rank = _projector_rank if projector else _model_rank
        best = min(map(rank, files))
        matches = [name for name in files if rank(name) == best]
    if len(matches) > 1:
        raise ValueError(f"{where} has several files that could be meant. Name one of: {_listing(matches)}.")
    return matches[0]


def rank_projectors(names: Iterable[str], model: str) -> list[str]:
    """The projectors among `names`, the likeliest for the file `model` first."""
    own, folder = model_name(model), PurePosixPath(model).parent

    def distance(name: str) -> tuple[bool, bool, int, _Rank]:
        shared = len(os.path.commonprefix([model_name(name), own]))  # noqa: RUF071 (These are not paths.)
        return model_name(name) != own, PurePosixPath(name).parent != folder, -shared, _projector_rank(name)

    return sorted(_of_kind(names, projector=True), key=distance)


def _of_kind(names: Iterable[str], *, projector: bool) -> list[str]:
    """A split file counts once. Hidden files, such as macOS's `._` companions, do not count."""
    firsts: dict[str, str] = {}
    for name in sorted(names):
        last = PurePosixPath(name).name
        if last.lower().endswith(".gguf") and last[0] != "." and bool(_PROJECTOR.search(last)) == projector:
            firsts.setdefault(_SHARD.sub("-*", name), name)
    return list(firsts.values())


def _plain(label: str) -> str:
    return re.sub(r"FP(?=16|32)", "F", label.upper())


def _quantization(name: str) -> str:
    return _plain(["", *_QUANTIZATION.findall(name)][-1])


def _model_rank(name: str) -> _Rank:
    if is_saved_file(name):
        return -1, 0, ""
    label = _quantization(name)
    kind, _, ending = label.partition("_")
    return _place(re.sub(r"\D", "", kind), _BITS), _place(ending, _ENDINGS), label


def _projector_rank(name: str) -> _Rank:
    return _place(label := _quantization(name), _FOR_PROJECTORS), 0, label


def _place(item: str, order: tuple[str, ...]) -> int:
    return order.index(item) if item in order else len(order)


def _listing(names: list[str]) -> str:
    return ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
