"""What code written for transformers, and peft and `Trainer` themselves, call on a model beside `forward`."""

import weakref
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from mllama_gguf.engine.engine import Engine
from mllama_gguf.errors import USE_LOAD_MODEL, not_imitated
from mllama_gguf.internals import network_of
from mllama_gguf.loaders import Metadata
from mllama_gguf.mllama import peft_names
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.engine_model import EngineModel
from mllama_gguf.mllama.generation.config import GenerationConfig, default_config
from mllama_gguf.mllama.generation.loop import generate
from mllama_gguf.mllama.training import recompute
from mllama_gguf.packing.offload import device_of
from mllama_gguf.packing.save import file_keys
from mllama_gguf.processing.tokenizer import Tokenizer

# What other libraries and their users look for on a `PreTrainedModel`.
_NOT_IMITATED = frozenset(
    {"model", "language_model", "vision_model", "lm_head", "can_generate", "input_modalities", "get_decoder"}
    | {"add_adapter", "load_adapter", "resize_token_embeddings", "set_attn_implementation", "tie_weights"}
)


class _Engines(weakref.WeakKeyDictionary[Engine, None]):
    """Oldest first. A model must not keep their caches alive, and a copy of it has none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class HfModel(EngineModel, ModelMixin):
    _supports_gradient_checkpointing = True
    disable_gradient_checkpointing: Any  # diffusers has no annotations.
    loss_type = "ForCausalLM"  # Then `Trainer` does not count each row's first label, which nothing predicts.
    defaults: Mapping[str, Any] = MappingProxyType({})  # The pipeline's keywords that were stored with the model.

    def __init__(self, text: TextConfig, vision: VisionConfig | None) -> None:
        super().__init__(text, vision)
        self._engines = _Engines()
        peft_names.install_hook()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        peft_names.install_hook()  # This may be another process.

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_IMITATED:
            raise not_imitated(self, name)
        return super().__getattr__(name)

    def _get_name(self) -> str:
        """`Trainer` shifts the labels for `label_smoothing_factor` only if this names a causal model that it knows."""
        return "MllamaForCausalLM" if self.text_config.cross_layers else "LlamaForCausalLM"

    def share_engine(self, engine: Engine, defaults: Mapping[str, Any]) -> None:
        """`generate` has the engine and the defaults of the oldest pipeline that still has this model."""
        self._engines[engine] = None
        if self._shared_engine() is engine:
            self.defaults = defaults

    def _shared_engine(self) -> Engine | None:
        return next((engine for engine in self._engines if network_of(engine.model) is self), None)

    def _tokenizer(self) -> Tokenizer:
        return engine.tokenizer if (engine := self._shared_engine()) else self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer:
        if not (keys := file_keys(self)):
            raise ValueError("Only a model that was loaded from a GGUF file has the vocabulary to generate with.")
        return Tokenizer(Metadata(Path("The model's file"), dict(keys)))

    @property
    def device(self) -> torch.device:
        """The one for the inputs. The first weight may be offloaded, and so on none."""
        first = super().device
        if first.type != "meta" and not getattr(self, "hf_device_map", None):
            return first
        return device_of(self, device_of(self.token_embd, first))

    def generate(
        self, inputs: Tensor | None = None, generation_config: Any = None, *, streamer: Any = None, **keywords: Any
    ) -> Any:
        """As in transformers: from a processor's output to `[rows, tokens]`, each prompt with its answer after it.

        It runs on the engine of the model's pipeline, and so shares its caches, its `max_length` and its `draft`.

        Args:
            inputs: `input_ids`, which may be a keyword too.
            generation_config: Its settings come after the keywords, and before the model's own.
            streamer: Its `put` gets the prompts and then each step's tokens. Its `end` is called after an error too.
            keywords: The processor's other tensors; `max_new_tokens`, `max_length`, `min_new_tokens`; `do_sample`,
                `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`; `eos_token_id`, `pad_token_id`,
                `stop_strings`; `num_return_sequences`; `logits_processor`, `stopping_criteria`;
                `return_dict_in_generate`, `output_scores` and `output_logits`. Any other is refused by name.
        """
        try:
            ids = keywords.pop("input_ids", None) if inputs is None else inputs
            keywords["generation_config"] = generation_config
            return generate(self, self._shared_engine(), self._tokenizer(), ids, streamer, keywords)
        finally:
            if streamer is not None:
                streamer.end()

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The defaults of `generate`, which may be changed or replaced."""
        return default_config(self._tokenizer(), self.defaults)

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> NoReturn:
        """peft looks for this method on a `CAUSAL_LM`."""
        raise TypeError(
            f"transformers' own loop cannot drive this model, whose KV cache is the engine's. {USE_LOAD_MODEL}"
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.token_embd

    def get_output_embeddings(self) -> nn.Module:
        return self.output

    def enable_input_require_grads(self) -> None:
        """Checkpointing here needs no gradient for the embeddings, and asking for one would slow generation."""

    def enable_gradient_checkpointing(self, gradient_checkpointing_func: Any = None) -> None:
        """Keep only each layer's input for the backward pass, which runs the layer again."""
        super().enable_gradient_checkpointing(gradient_checkpointing_func or recompute)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None) -> None:
        self.enable_gradient_checkpointing(partial(recompute, **gradient_checkpointing_kwargs or {}))

    def gradient_checkpointing_disable(self) -> None:
        self.disable_gradient_checkpointing()

    # transformers' later names for the same.

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        if every_n_layers != 1 or offload:
            raise ValueError(f"Checkpointing does not support every_n_layers or offload. {USE_LOAD_MODEL}")
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs)

    activation_checkpointing_disable = gradient_checkpointing_disable
    is_activation_checkpointing = ModelMixin.is_gradient_checkpointing
