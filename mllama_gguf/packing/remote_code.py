"""The files by which diffusers finds our classes in a saved folder, with `trust_remote_code=True`.

It imports no package just because a `model_index.json` names one, but it runs a file of that name beside the component.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PACKAGE = "mllama_gguf"


def name_after_package(kind: type) -> None:
    """A saved pipeline records a class's module: see `saved_names.py`. A user's subclass keeps its own."""
    if kind.__module__.startswith(f"{PACKAGE}."):
        kind.__module__ = PACKAGE


def module_text(class_name: str) -> str:
    """Any one gives all our classes, since Python may run the bytecode of another that diffusers copied just before."""
    return f'"""This folder needs the package mllama-gguf."""\n\nfrom {PACKAGE} import {class_name}, __getattr__\n'


def public_name(component: object) -> str:
    """Of its class, or of the nearest of ours if it is a user's subclass."""
    return next(kind.__name__ for kind in type(component).__mro__ if kind.__module__ == PACKAGE)


def model_texts(model: object, config: Mapping[str, Any]) -> dict[str, str]:
    """By their names in the model's folder. `AutoModel` reads the second."""
    name = public_name(model)
    config = {"_class_name": name, **config, "auto_map": {"AutoModel": f"{PACKAGE}.{name}"}}
    return {f"{PACKAGE}.py": module_text(name), "config.json": json.dumps(config, indent=2) + "\n"}


def write_module(component: object, folder: str | os.PathLike[str]) -> None:
    Path(folder, f"{PACKAGE}.py").write_text(module_text(public_name(component)), encoding="utf-8")


class SavedWithModule:
    """For our subclass of a tokenizer or a processor. It goes first among the bases."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        name_after_package(cls)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        written = super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        write_module(self, save_directory)
        return written
