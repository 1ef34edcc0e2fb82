"""The network as a diffusers model, which loads from a GGUF file and saves to one."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, Self, TypeVar

import torch
from diffusers import ConfigMixin
from diffusers.configuration_utils import register_to_config
from torch import nn

from mllama_gguf.dynamo import room_for_variants
from mllama_gguf.engine.engine import MAX_LENGTH
from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.internals import parse_to, wrap_compiled_call
from mllama_gguf.loaders import ModelFile, SourceLike, StoredTensor
from mllama_gguf.loaders.decoder import ROPE
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.checkpoint import Checkpoint, load_checkpoint, read_checkpoint
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.hf_model import HfModel
from mllama_gguf.mllama.names import file_name
from mllama_gguf.mllama.vision import VisionLayer
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.packing.state_dict import fill, key_errors


class MllamaModel(Pretrained, HfModel, ConfigMixin):
    """Llama 3.2 Vision, or a Llama without its vision tower and cross-attention. Load one with `from_single_file`."""

    _repeated_blocks = ("SelfAttentionLayer", "CrossAttentionLayer", "VisionLayer")
    is_spread_by_default = False  # Whether it has a device map that nobody asked for.
    # diffusers has no annotations.
    config: Any
    dtype: torch.dtype
    register_to_config: Any

    @register_to_config
    def __init__(self, text: dict[str, Any], vision: dict[str, Any] | None) -> None:
        super().__init__(TextConfig(**text), VisionConfig(**vision) if vision else None)
        self.register_to_config(model_type="mllama" if text["cross_layers"] else "llama")  # peft reads it.

    @classmethod
    def from_gguf(cls, source: SourceLike, **options: Any) -> Self:
        """For `from_single_file`, which takes the pipeline's keywords but for `max_length`, `max_tiles` and `draft`."""
        chosen = parse_options(options)
        checkpoint = load_checkpoint(source, chosen.files)
        model = fill_model(checked_model(cls, checkpoint), checkpoint, chosen)
        model.defaults = checkpoint.defaults()
        return model.place(chosen)

    stored_name = staticmethod(file_name)

    @staticmethod
    def check_saved(file: ModelFile) -> None:
        checked_model(MllamaModel, read_checkpoint(file))

    def place(self, options: LoadOptions, max_length: int = MAX_LENGTH, *, spread: bool = False) -> Self:
        """From the CPU to its dtype and devices, with room for `max_length` tokens in its cache. It is not public."""
        self.to(options.dtype)
        return options.place(self, self.partition(options.dtype, max_length), spread=spread)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A dtype changes the compute type, and never the packed bytes."""
        device, dtype, non_blocking = parse_to(*args, **kwargs)
        if device is not None:
            super().to(device, non_blocking=non_blocking)
        return self if dtype is None else nn.Module.to(self, dtype=dtype)  # ModelMixin's own warns about any dtype.

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """In place. Generating uses up dynamo's default limit of variants, so a direct call gets a higher one."""
        super().compile(*args, **kwargs)
        wrap_compiled_call(self, room_for_variants())

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> None:
        """As in diffusers, with the vision tower in groups of its own, so that it is not fetched for every token."""
        given = inspect.signature(super().enable_group_offload).bind(*args, **kwargs).arguments
        # With a stream, diffusers cannot nest one set of groups in another.
        nested = {} if given.get("use_stream") else {"block_modules": ["v"]}
        super().enable_group_offload(**nested | given)


Model = TypeVar("Model", bound=MllamaModel)


def empty_model(kind: type[Model], checkpoint: Checkpoint) -> Model:
    """The model that the checkpoint's keys describe, on the meta device."""
    text, vision = TextConfig.read(checkpoint), VisionConfig.read(checkpoint)
    with torch.device("meta"):
        return kind(asdict(text), vision and asdict(vision))


def tensor_errors(model: MllamaModel, checkpoint: Checkpoint) -> Iterator[GGUFError]:
    return (checkpoint.tensor_error(*each) for each in key_errors(model, _weights(model, checkpoint), file_name))


def checked_model(kind: type[Model], checkpoint: Checkpoint) -> Model:
    """An empty model, or an error if the checkpoint's tensors do not fit it."""
    model = empty_model(kind, checkpoint)
    if error := next(tensor_errors(model, checkpoint), None):
        raise error
    return model


def parse_options(options: dict[str, Any]) -> LoadOptions:
    if (chosen := LoadOptions.parse(**options)).precision != "auto":
        raise ValueError(
            f"precision={chosen.precision!r} does not apply to MLlama's pipeline, whose decoder never uses int8. "
            "Its vision tower follows vision_precision=."
        )
    return chosen


def fill_model(model: Model, checkpoint: Checkpoint, options: LoadOptions) -> Model:
    """Give an empty model its weights, on the CPU and in float32."""
    fill(model, _weights(model, checkpoint), options.kernels, rename=file_name)
    planner.allow(model, options.kernels, with_int8=options.vision_precision == "auto")
    if model.v is not None and not model.v.empty_tiles_are_alike():
        warn_once(f"{checkpoint.metadata.path} embeds each empty tile differently, so small images are slower.")
        model.v.config = replace(model.v.config, alike_empty_tiles=False)
        model.register_to_config(vision=asdict(model.v.config))
    model.origin = checkpoint.origin()
    return model


def _weights(model: MllamaModel, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """With a gate of 1 wherever a vision layer has none in the file."""
    one = StoredTensor.computed(lambda: torch.ones(1, dtype=torch.float32), (1,))
    ungated = [path for path, layer in model.named_modules() if isinstance(layer, VisionLayer) and not layer.gated]
    gates = {f"{path}.{gate}": one for path in ungated for gate in ("attn_gate", "ffn_gate")}
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name != ROPE} | gates
