"""diffusers' ways to move, cast and offload a pipeline, kept in step with its engine and its default device map."""

from typing import Any, Self

import torch
from diffusers import DiffusionPipeline

from mllama_gguf.engine.engine import Engine
from mllama_gguf.internals import network_of, parse_to
from mllama_gguf.mllama.model import MllamaModel
from mllama_gguf.packing.offload import drop_hook_remains, execution_device
from mllama_gguf.packing.options import LoadOptions


class MovablePipeline(DiffusionPipeline):
    hf_device_map: dict[str, Any] | None
    _engine: Engine

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As in diffusers. The packed bytes never change, and the cache is not left behind on the old device.

        A model that was too large for the default GPU stays offloaded while it is on that GPU.
        """
        with self._engine.between_calls():
            before = self.device, self.dtype
            if not args and kwargs == {"dtype": self.dtype}:  # `from_pipe` asks this even of an offloaded model.
                return self
            if self._is_spread_by_default():
                device, dtype, _ = parse_to(*args, **{k: v for k, v in kwargs.items() if k in ("device", "dtype")})
                main = execution_device(self.model)
                if device is None or (device.type == main.type and device.index in (None, main.index)):
                    self._spread_anew(dtype or self.dtype)
                    return self
                self.reset_device_map()
            super().to(*args, **kwargs)
            if (self.device, self.dtype) != before:
                self._engine.invalidate()
                if isinstance(self._engine.draft, MllamaModel):
                    self._engine.draft.to(self.device, self.dtype)
        return self

    def _is_spread_by_default(self) -> bool:
        return getattr(self.model, "is_spread_by_default", False)

    def _spread_anew(self, dtype: torch.dtype) -> None:
        if dtype != self.dtype:
            self.reset_device_map()
            if isinstance(self._engine.draft, MllamaModel):
                self._engine.draft.to(dtype)
            options = LoadOptions.parse(dtype=dtype, kernels="torch")
            network_of(self.model).place(options, self.config.max_length, spread=True)
            self.hf_device_map = getattr(self.model, "hf_device_map", None)

    def _drop_default_map(self) -> None:
        """diffusers refuses to offload over a device map, though this one is not the caller's."""
        if self._is_spread_by_default():
            self.reset_device_map()

    def enable_model_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._drop_default_map()
        super().enable_model_cpu_offload(*args, **kwargs)

    def enable_sequential_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._drop_default_map()
        super().enable_sequential_cpu_offload(*args, **kwargs)

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> None:
        self._drop_default_map()
        super().enable_group_offload(*args, **kwargs)

    def reset_device_map(self) -> None:
        if self.hf_device_map is None:
            return
        with self._engine.between_calls():
            self._engine.invalidate()
            self.model.is_spread_by_default = False
            super().reset_device_map()
            self.model.hf_device_map = None

    def remove_all_hooks(self) -> None:
        super().remove_all_hooks()
        drop_hook_remains(network_of(self.model))
