"""A pipeline's methods for LoRA adapters, under diffusers' names."""

import os
from collections.abc import Sequence
from typing import Any

from mllama_gguf.engine.engine import Engine
from mllama_gguf.internals import network_of
from mllama_gguf.loaders import HubOptions, SourceLike
from mllama_gguf.loaders.gguf_adapter import read_adapter
from mllama_gguf.mllama.lora import load_adapter, save_adapter
from mllama_gguf.mllama.names import adapter_tensor
from mllama_gguf.packing import lora


class LoraMixin:
    """The engine notices each change that these make, and drops the caches that it makes stale."""

    model: Any
    _engine: Engine

    def load_lora_weights(
        self,
        pretrained_model_name_or_path: SourceLike,
        adapter_name: str | None = None,
        *,
        scale: float = 1.0,
        subfolder: str | None = None,
        weight_name: str | None = None,
        **options: Any,
    ) -> None:
        """Lay a PEFT LoRA adapter over the packed weights, beside any that are active. It needs `peft`.

        Args:
            pretrained_model_name_or_path: The adapter's folder or Hub repository, or its safetensors or GGUF file.
            adapter_name: For `set_adapters`. By default "default_0", "default_1" and so on.
            scale: What its effect is multiplied by.
            subfolder: Where it is within the folder or repository.
            weight_name: Its safetensors file there, if that is not adapter_model.safetensors.
            options: `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`, as in diffusers.
        """
        lora.check_scale(scale)
        adapter = read_adapter(
            pretrained_model_name_or_path, adapter_tensor, HubOptions(**options), subfolder, weight_name
        )
        with self._engine.between_calls():
            load_adapter(network_of(self.model), adapter, adapter_name, scale)

    def save_lora_weights(self, save_directory: str | os.PathLike[str], adapter_name: str | None = None) -> None:
        """Write a PEFT adapter under transformers' names, which fits any quantization and transformers' own model.

        A failure leaves what the folder held.

        Args:
            save_directory: The folder, which is made if need be. An earlier adapter in it is replaced.
            adapter_name: By default, one adapter is written that does what all the active ones do, at their scales.
        """
        with self._engine.step_lock.exclusive():
            save_adapter(network_of(self.model), save_directory, adapter_name)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Use these loaded adapters and no others, at one scale or one for each. The default is 1."""
        names = _listed(adapter_names)
        given = 1.0 if adapter_weights is None else adapter_weights
        scales = list(given) if isinstance(given, Sequence) else [given] * len(names)
        if len(scales) != len(names):
            raise ValueError(f"There are {len(names)} adapters but {len(scales)} scales.")
        with self._engine.between_calls():
            lora.activate(network_of(self.model), dict(zip(names, scales, strict=True)))

    def get_active_adapters(self) -> list[str]:
        """The names of those that are set, whether or not `disable_lora` has switched them off."""
        return list(lora.active(network_of(self.model)))

    def get_list_adapters(self) -> dict[str, list[str]]:
        """The names of all that are loaded, under that of their component, "model"."""
        names = lora.names(network_of(self.model))
        return {"model": names} if names else {}

    def disable_lora(self) -> None:
        """Switch the adapters off, with any that join them, until `enable_lora` or until the last is removed."""
        with self._engine.between_calls():
            lora.set_enabled(network_of(self.model), False)

    def enable_lora(self) -> None:
        """Use the active adapters again, at their scales."""
        with self._engine.between_calls():
            lora.set_enabled(network_of(self.model), True)

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """Remove these adapters and free their weights. The others keep their scales, and stay active or inactive."""
        with self._engine.between_calls():
            lora.remove(network_of(self.model), _listed(adapter_names))

    def unload_lora_weights(self) -> None:
        """Remove every adapter, one that Ollama stored too, which leaves exactly the base model."""
        with self._engine.between_calls():
            lora.remove_all(network_of(self.model))


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
