"""The whole model, behind one `forward`."""

import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.loaders import Checkpoint, FileOptions, SourceLike, in_repository, load_checkpoint
from mllama_gguf.model.cache import Cache, ImageMemory, KeyValues
from mllama_gguf.model.compiling import room_for_variants, varying
from mllama_gguf.model.config import TextConfig, VisionConfig
from mllama_gguf.model.narrow import normed, widened
from mllama_gguf.model.offloading import in_group, visiting
from mllama_gguf.model.options import LoadOptions
from mllama_gguf.model.saving import Origin, SaveOptions, save
from mllama_gguf.model.step import grouped, step
from mllama_gguf.model.text import CrossAttentionLayer, SelfAttentionLayer, rotations
from mllama_gguf.model.vision import VisionTower
from mllama_gguf.model.weights import assign_weights, misfits
from mllama_gguf.quant.layers import Kernels


@dataclass
class MllamaModelOutput(BaseOutput):
    logits: Tensor | None = None
    image_layers: list[KeyValues] | None = None


class MllamaModel(ModelMixin, ConfigMixin):
    """Llama 3.2 Vision, or a Llama without its vision tower and cross-attention. Load one with `from_single_file`."""

    _repeated_blocks = ("SelfAttentionLayer", "CrossAttentionLayer", "VisionLayer")
    _origin: Origin | None = None
    _compiled_step: Callable[..., Tensor] | None = None

    @register_to_config
    def __init__(self, text: dict[str, Any], vision: dict[str, Any] | None) -> None:
        super().__init__()
        self.text_config = config = TextConfig(**text)
        self.v = VisionTower(VisionConfig(**vision)) if vision else None
        if self.v is not None:
            self.mm = nn.Linear(self.v.config.width * (1 + len(self.v.config.taps)), config.width)
        self.token_embd = nn.Embedding(config.embedding_rows, config.width)
        self.blk = nn.ModuleList(
            CrossAttentionLayer(config) if index in config.cross_layers else SelfAttentionLayer(config)
            for index in range(config.layers)
        )
        self.output_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.output = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied_output:
            self.output.weight = self.token_embd.weight

    @classmethod
    def from_single_file(cls, source: SourceLike, **options: Any) -> Self:
        """Load a GGUF file. The keywords are those of `MllamaPipeline.from_single_file`, less `max_length`."""
        chosen = LoadOptions.parse(**options)
        checkpoint = load_checkpoint(source, chosen.files)
        return cls._fitting(checkpoint)._fill(checkpoint, chosen)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: SourceLike,
        *,
        gguf_file: str | None = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a GGUF file from a Hub repository or a folder, as `MllamaPipeline.from_pretrained` does."""
        return cls.from_single_file(in_repository(pretrained_model_name_or_path, gguf_file, subfolder), **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write the weights, still packed. The keywords are those of `MllamaPipeline.save_pretrained`."""
        save(self, self._origin, save_directory, SaveOptions.parse(options), check=self._check_saved)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A dtype changes the compute type, and never the packed bytes."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None:
            super().to(device, non_blocking=non_blocking)
        return nn.Module.to(self, dtype=dtype)  # ModelMixin's own warns about any dtype.

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> None:
        """As in diffusers, with the vision tower in groups of its own, so that it is not fetched for every token."""
        given = inspect.signature(super().enable_group_offload).bind(*args, **kwargs).arguments
        # With a stream, diffusers cannot nest one set of groups in another.
        nested = {} if given.get("use_stream") else {"block_modules": ["v"]}
        super().enable_group_offload(**nested | given)

    @classmethod
    def _check_saved(cls, path: Path, *, encoder: bool = False) -> None:
        try:
            # Not mapped: an error would keep the map, and Windows could not delete the file.
            cls._fitting(load_checkpoint(path, FileOptions(disable_mmap=True), encoder=encoder))
        except GGUFError as error:
            raise ValueError(
                f"Cannot save a model whose layers were changed, as by an adapter: {str(error).partition(': ')[2]}"
            ) from None

    @classmethod
    def _empty(cls, checkpoint: Checkpoint) -> Self:
        """The model that the checkpoint's keys describe, on the meta device."""
        text, vision = TextConfig.read(checkpoint), VisionConfig.read(checkpoint)
        with torch.device("meta"):
            return cls(asdict(text), vision and asdict(vision))

    @classmethod
    def _fitting(cls, checkpoint: Checkpoint) -> Self:
        """An empty model, or an error if the checkpoint's tensors do not fit it."""
        model = cls._empty(checkpoint)
        if error := next(misfits(model, checkpoint), None):
            raise error
        return model

    def _fill(self, checkpoint: Checkpoint, options: LoadOptions) -> Self:
        self._assign(checkpoint, options.kernels)
        return options.place(self.eval())

    def _assign(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        assign_weights(self, checkpoint, kernels)
        if self.v is not None and not self.v.empty_tiles_are_alike():
            warn_once(f"{checkpoint.metadata.path} embeds each empty tile differently, so small images are slower.")
            self.v.config = replace(self.v.config, alike_empty_tiles=False)
            self.register_to_config(vision=asdict(self.v.config))
        self._origin = Origin.read(checkpoint)

    def _compile_step(self, **options: Any) -> None:
        """Compile a decoding step whole, whatever else is compiled."""
        self._compiled_step = torch.compile(MllamaModel._decode, **options)

    def __getstate__(self) -> dict[str, Any]:
        """Like torch's own modules, a copy is not compiled."""
        return {name: value for name, value in super().__getstate__().items() if name != "_compiled_step"}

    @property
    def _tower(self) -> VisionTower:
        if self.v is None:
            raise ValueError("This model was loaded without a vision tower, so it takes no pixel_values.")
        return self.v

    @property
    def _cross_layers(self) -> list[CrossAttentionLayer]:
        return [layer for layer in self.blk if isinstance(layer, CrossAttentionLayer)]

    def _weights_of_a_step(self, *, with_images: bool) -> list[nn.Parameter]:
        """Those that one decoding step reads."""
        modules: list[nn.Module] = [self.output_norm, self.output]
        for layer in self.blk:
            if isinstance(layer, SelfAttentionLayer):
                modules.append(layer)
            elif with_images:
                modules += (m for name, m in layer.named_children() if not name.endswith(("k_proj", "v_proj")))
        return [parameter for module in modules for parameter in module.parameters()]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        aspect_ratio_ids: Tensor | None = None,
        aspect_ratio_mask: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        images: ImageMemory | None = None,
    ) -> MllamaModelOutput:
        """Given a processor's output, return float32 `logits` `[B, S, vocabulary]`.

        The pipeline does all its work through this method too, in two further forms that are not public:

        - Images and no `input_ids` give `image_layers`, the keys and values that go into `images`. They are
          those of the image tokens at `positions` `[M]`, which leaves out the empty tiles.
        - With a `cache`, the tokens are written at `positions` `[B, S]` and only the last one's logits come
          back. `attention_mask` is then `[B, W]`: its shape says how much of the cache is in use.
        """
        with room_for_variants():
            if pixel_values is not None:
                if aspect_ratio_ids is None or aspect_ratio_mask is None:
                    raise ValueError("pixel_values needs aspect_ratio_ids and aspect_ratio_mask.")
                if input_ids is None and positions is not None:
                    features = self._see(pixel_values, aspect_ratio_ids, aspect_ratio_mask, positions)
                    return MllamaModelOutput(image_layers=self._remember(features, compact=True))
                if input_ids is None or cross_attention_mask is None:
                    raise ValueError("pixel_values needs input_ids and a cross_attention_mask.")
                features = self._see(pixel_values, aspect_ratio_ids, aspect_ratio_mask)
                layers = self._remember(features, compact=False)
                tiles = cross_attention_mask.bool().flatten(2)
                images = ImageMemory(layers, tiles.repeat_interleave(self._tower.config.tile_tokens, dim=2))
            if input_ids is None:
                raise ValueError("The model needs input_ids.")

            present = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
            if positions is None:
                positions = (present.cumsum(-1) - 1).clamp(min=0)
            decode: Callable[..., Tensor] = MllamaModel._decode
            if not torch.compiler.is_compiling() and cache is not None and input_ids.shape[1] == 1:
                decode = self._compiled_step or decode
            return MllamaModelOutput(logits=decode(self, input_ids, present, positions, cache, images))

    def _see(self, pixels: Tensor, aspect_ids: Tensor, real_tiles: Tensor, positions: Tensor | None = None) -> Tensor:
        """The projected features `[B, images * tiles * tokens, D]`, or only those at `positions`."""
        # A slot without an image counts as one real tile, so that its attention has keys. No text sees it.
        real_tiles = real_tiles.bool() | (torch.arange(pixels.shape[2], device=pixels.device) == 0)
        features = self._tower(pixels.flatten(0, 1), aspect_ids.flatten(), real_tiles.flatten(0, 1))
        features = features.reshape(pixels.shape[0], -1, features.shape[-1])
        if positions is not None:
            features = features[:, positions.to(features.device)]  # The tower may be on another GPU.
        return self.mm(features)

    def _remember(self, features: Tensor, *, compact: bool) -> list[KeyValues]:
        memories = []
        for layer in self.blk:
            with visiting(layer):
                if isinstance(layer, CrossAttentionLayer):
                    memory = layer.remember(features)
                    memories.append(layer.attend.compact(memory) if compact else memory)
        return memories

    def _decode(
        self, ids: Tensor, present: Tensor, positions: Tensor, cache: Cache | None, images: ImageMemory | None
    ) -> Tensor:
        slots = torch.arange(present.shape[1], device=ids.device)
        own_slot = (slots if cache is None else positions)[..., None]
        visible = ((slots < own_slot) & present[:, None]) | (slots == own_slot)  # Padding sees itself: no NaN.
        rotation = rotations(positions, self.text_config)
        caches, image_layers = iter(cache or []), iter(images.layers if images else [])

        x = self.token_embd(ids)
        # The marks serve layers that are compiled one by one.
        context = varying(positions, 0, 1), varying(rotation, 0, 1), varying(visible, 0, 1, 2)
        layers = [
            layer
            for layer in self.blk
            if images is not None or isinstance(layer, SelfAttentionLayer) or in_group(layer)
        ]
        parts, x = layers if cache is None else grouped(layers, x), widened(x)
        for part in parts:
            if isinstance(part, list):
                x = step(part, [next(caches) for _ in part], x, *context)
            elif isinstance(part, SelfAttentionLayer):
                x = part(varying(x, 0, 1), *context, next(caches, None))
            elif images is not None:
                x = part(varying(x, 0, 1), next(image_layers), images.visible)
            else:
                with visiting(part):
                    pass
        return self.output(normed(self.output_norm, x if cache is None else x[:, -1:])).float()
