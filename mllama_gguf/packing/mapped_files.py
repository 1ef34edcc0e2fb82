"""The files on whose maps a model's weights lie. One that is written in place would give garbage, or SIGBUS."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mllama_gguf.errors import FileChanged
from mllama_gguf.internals import accelerate_hook
from mllama_gguf.loaders.memory_map import MappedFile, mapped_files


def files_of(model: nn.Module) -> list[MappedFile]:
    addresses = [weight.data_ptr() for weight in _weights(model) if weight.is_cpu]
    return [file for file in mapped_files() if any(map(file.addresses.__contains__, addresses))]


def check_files(model: nn.Module) -> None:
    """It walks the model only if some mapped file has changed."""
    for file in filter(MappedFile.has_changed, mapped_files()):
        if file in files_of(model):
            raise FileChanged(
                f"{file.path} has changed since it was loaded, and the model reads its weights from it. Load it again. "
                "To replace a file that is in use, rename the new one over it."
            )


def check_before_forward(model: nn.Module, _: object) -> None:
    """A forward pre-hook. A compiled graph cannot look at files."""
    if not torch.compiler.is_compiling():
        check_files(model)


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """With those that accelerate has offloaded."""
    for module in model.modules():
        offloaded = getattr(accelerate_hook(module), "weights_map", None)
        for name, weight in module.named_parameters(recurse=False):
            yield offloaded.get(name, weight) if weight.is_meta and offloaded is not None else weight
