"""How our layers differ from transformers': in their paths, and in the order of the rows of q and k."""

import re
from collections.abc import Mapping
from typing import Any

from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.mllama.layout import CROSS_ROWS, VISION_ROWS
from mllama_gguf.mllama.names import file_name, hf_name
from mllama_gguf.mllama.network import Mllama


def hf_paths(model: Mllama, path: str) -> list[str]:
    """Of the module at `path`: transformers' own, and for MLlama also the one before 4.52. Or none."""
    name = hf_name(ours := file_name(f"{path}.weight")).removesuffix(".weight")
    if f"{name}.weight" == ours:
        return []
    if not model.text_config.cross_layers:
        return [name if name == "lm_head" else f"model.{name}"]
    if name == "lm_head":
        return [name, f"language_model.{name}"]
    if is_vision(ours):
        return [f"model.{name}", name]
    return [f"model.language_model.{name}", f"language_model.model.{name}"]


def interleaved_head(name: str, model: Mllama, keys: Mapping[str, Any]) -> int:
    """The size of a head, if the rows of this tensor are interleaved within each. Otherwise 0."""
    if not re.search(r"attn_[qk](_proj|_norm)?\.weight$", name):
        return 0
    order = keys.get(key) if (key := order_key(name)) else "interleaved"
    if order is None:
        raise ValueError(
            f"The model's file does not record the order of the rows of {name}, which an adapter must match. "
            "Load the file that it was saved from."
        )
    size = model.tower.config.width // model.tower.config.heads if is_vision(name) else model.text_config.head_size
    return size if order == "interleaved" else 0


def order_varies(name: str) -> bool:
    """Whether the order of this tensor's rows depends on which converter wrote the file."""
    return bool(re.search(r"(^v\..*attn_[qk]|cross_attn_[qk]_(proj|norm))\.weight$", name))


def order_key(name: str) -> str:
    """The file's key that records the order of this tensor's rows. Empty if that never varies."""
    return (VISION_ROWS if is_vision(name) else CROSS_ROWS) if order_varies(name) else ""
