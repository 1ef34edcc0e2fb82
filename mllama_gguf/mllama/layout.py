"""How a converter stored MLlama's tensors, and the way from that to the canonical form.

Canonical means the names of Ollama 0.7.1 and later, with these made uniform:

- A gate holds the factor to multiply by, not the value before tanh.
- The cross-attention q and k norms are in the order of their projections' rows.
- The patch embedding is a matrix over flattened patches.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders.decoder import interleaved
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.mllama.row_order import rows_are_interleaved

# What each word of `layout=` settles. Names of tensors are never in doubt.
_WORDS = {
    "two-files": {"raw_gates": False, "interleaved_rows": True},
    "ollama-0.7.0": {"raw_gates": True, "interleaved_rows": False},
    "ollama-0.7.1": {"raw_gates": False, "interleaved_rows": True},
    "raw-gates": {"raw_gates": True},
    "tanh-gates": {"raw_gates": False},
    "plain-rows": {"interleaved_rows": False},
    "interleaved-rows": {"interleaved_rows": True},
}
# In the vision layers of the two-file layout. Its two MLP matrices really have each other's names.
_FROM_OLD = {
    "ln1": "attn_norm",
    "ln2": "ffn_norm",
    "attn_out": "attn_output",
    "ffn_up": "ffn_down",
    "ffn_down": "ffn_up",
}
_TO_OLD = {new: old for old, new in _FROM_OLD.items()}
_LATER_KEY = "tokenizer.ggml.eos_token_ids"  # Ollama 0.7.0 did not write it.

# What a converted file records. Gates are as Ollama 0.20.7 needs them, and norms are in the order of their rows.
_VERSION = "mllama-gguf.layout_version"
OUR_KEYS = {
    _VERSION: 1,
    "mllama-gguf.cross_gates": "raw",
    "mllama-gguf.vision_gates": "tanh",
    "mllama-gguf.cross_norms": "as-rows",
}
# "plain" or "interleaved", for the q and k projections. Only an adapter needs to know.
CROSS_ROWS, VISION_ROWS = "mllama-gguf.cross_rows", "mllama-gguf.vision_rows"
TAP_SHIFT = "mllama.vision.intermediate_layers_shift"  # What converting added to the indices, so it is added once.
_ORDERS = {"plain": False, "interleaved": True}


@dataclass(frozen=True)
class Layout:
    writer: Literal["ollama", "converted", "saved"]
    old_names: bool
    raw_gates: bool  # Whether the global vision layers' gates are stored before tanh.
    interleaved_rows: bool | None  # Of the cross-attention q and k projections. None if it is not known.
    interleaved_vision_rows: bool | None
    guessed: bool = False

    @property
    def raw_cross_gates(self) -> bool:
        return self.writer != "saved"

    def row_keys(self) -> dict[str, str]:
        known = {CROSS_ROWS: self.interleaved_rows, VISION_ROWS: self.interleaved_vision_rows}
        return {key: "interleaved" if order else "plain" for key, order in known.items() if order is not None}

    def stored_name(self, name: str) -> str:
        return _renamed(name, _TO_OLD) if self.old_names else name

    def canonical(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        tensors = {}
        for name, tensor in stored.items():
            if (self.raw_cross_gates and is_cross_gate(name)) or (self.raw_gates and _is_global(name)):
                tensor = tensor.map(torch.tanh)
            elif (
                self.writer == "ollama" and self.interleaved_rows and name.endswith(("q_norm.weight", "k_norm.weight"))
            ):
                # The converter reorders the rows of the projections, but not the norms that follow them.
                tensor = tensor.map(lambda norm: interleaved(norm, len(norm)))
            elif name == "v.patch_embd.weight":
                tensor = replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:])))
            tensors[_renamed(name, _FROM_OLD) if self.old_names else name] = tensor
        return tensors


def saved_layout(keys: Metadata) -> Layout:
    """It is canonical already. One that does not record its rows shows them only by the key of Ollama 0.7.1."""
    later = "interleaved" if _LATER_KEY in keys.values else ""
    cross, vision = (_ORDERS.get(keys.get(key, str, later)) for key in (CROSS_ROWS, VISION_ROWS))
    return Layout("saved", False, False, cross, vision)


def is_converted(keys: Metadata) -> bool:
    return _VERSION in keys.values


def converted_layout(keys: Metadata, tensors: dict[str, StoredTensor]) -> Layout:
    for key, known in OUR_KEYS.items():
        if (value := keys.values.get(key, known)) != known:
            raise keys.error(f"{key} is {value!r:.80}, and this release reads only {known!r}. Upgrade it")
    old_names = _has_old_names(tensors)  # A text half may be paired with a projector later.
    cross, vision = (_ORDERS.get(keys.get(key, str, "")) for key in (CROSS_ROWS, VISION_ROWS))
    return Layout("converted", old_names, False, cross, old_names or vision)


def _has_old_names(tensors: dict[str, StoredTensor]) -> bool:
    return any(name.startswith("v.") and ".ln1." in name for name in tensors)


def parse_layout(words: str | None) -> dict[str, bool]:
    """The fields of `Layout` that the user's comma-separated words settle."""
    if words is None:
        return {}
    listed = [word.strip() for word in words.split(",")] if isinstance(words, str) else []
    if not listed or not _WORDS.keys() >= set(listed):
        raise ValueError(f"layout must be one of {', '.join(_WORDS)}, or several with commas, got {words!r}.")
    return {field: value for word in listed for field, value in _WORDS[word].items()}


def detect_layout(keys: Metadata, tensors: dict[str, StoredTensor], settled: dict[str, bool]) -> Layout:
    """The user's words come first, then what the keys and weights show, and last what Ollama is likeliest to write."""
    old_names, later_key = _has_old_names(tensors), _LATER_KEY in keys.values
    raw = settled.get("raw_gates", False if old_names else _gates_are_raw(tensors))
    if (rows := settled.get("interleaved_rows")) is None:
        rows = later_key or rows_are_interleaved(tensors)
    # Ollama began to interleave the rows a day before it added that key, and left the gates raw.
    guessed = not later_key and (rows is not False if raw is None else raw and rows is None)
    if guessed:
        own = "raw-gates,interleaved-rows" if rows else "ollama-0.7.0"
        other = "ollama-0.7.1" if raw is None else "raw-gates,interleaved-rows"
        warn_of_loss(
            f"{keys.path} does not show which version of Ollama wrote it, and is read as 0.7.0's. If answers about "
            f"images are poor, pass layout='{other}'. If they are good, layout='{own}' ends this warning."
        )
    guessed |= old_names and rows is None  # The converter of the two-file layout is not public.
    raw = not later_key if raw is None else raw
    rows = (old_names or not raw) if rows is None else rows
    # Ollama began to interleave the vision tower's rows when it began to apply its gates.
    return Layout("ollama", old_names, raw, rows, rows and not raw, guessed)


def _gates_are_raw(tensors: dict[str, StoredTensor]) -> bool | None:
    """Trained gates are 16-bit values of any size. After tanh they fill float32's fraction and are at most 1.

    None if rounding or zeros hide the difference.
    """
    gates = {name: tensor for name, tensor in tensors.items() if tensor.shape == (1,) and name.startswith("v.")}
    in_question = [tensor for name, tensor in gates.items() if _is_global(name)]
    if not in_question:
        return False
    values = torch.cat([tensor.floats() for tensor in in_question])
    if (values.abs() > 1).any():
        return True
    if not _fit_16_bits(values):
        return False
    # The embeddings' gates are always stored after tanh. If they fit 16 bits too, the whole file was rounded.
    rounded = all(_fit_16_bits(tensor.floats()) for name, tensor in gates.items() if not _is_global(name))
    narrow = any(tensor.qtype != GGMLQuantizationType.F32 for tensor in in_question)
    return None if rounded or narrow or not values.any() else True


def _fit_16_bits(values: Tensor) -> bool:
    return not (values.view(torch.int32) & 0x1FFF).any()


def is_cross_gate(name: str) -> bool:
    return name.endswith(("cross_attn_attn_gate", "cross_attn_mlp_gate"))


def _is_global(name: str) -> bool:
    return name.startswith("v.global.") and name.endswith("_gate")


def _renamed(name: str, parts: dict[str, str]) -> str:
    return ".".join(parts.get(part, part) for part in name.split(".")) if name.startswith("v.") else name
