"""The network as the engine's `Model`, whose methods say what each of these is for."""

from typing import Any

import torch
from torch import Tensor, nn

from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine.batch import ForwardBatch, KeyValues
from mllama_gguf.engine.model import CacheSizes, Encoding, Plan
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.encoding_steps import encoding_steps
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.mllama.text import rotations
from mllama_gguf.mllama.tiling import image_inputs
from mllama_gguf.packing.device_map import Partition
from mllama_gguf.packing.mapped_files import check_files
from mllama_gguf.packing.offload import device_of
from mllama_gguf.processing.prompt import TiledImage

TOWER = "mm", "v"  # The parts that run once for each image.


class EngineModel(Mllama):
    # `forward` reads weights through these two. A graph cannot look at a file, and the engine does so itself.

    def image_features(self, *args: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            check_files(self)
        return super().image_features(*args)

    def decoder(self, batch: ForwardBatch, *args: Any) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        if not (torch.compiler.is_compiling() or batch.text.layers):
            check_files(self)
        return super().decoder(batch, *args)

    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    def cache_sizes(self, dtype: torch.dtype, device: torch.device) -> CacheSizes:
        text, tiles = self.text_config, (self.v.config.tile_tokens, self.v.config.max_tiles) if self.v else (0, 0)
        native = device.type == "cpu" and any(getattr(module, "native", False) for module in self.blk.modules())
        image_dtype = torch.float16 if native else dtype  # See `Attention.compact`.
        return CacheSizes(text.token_bytes(dtype), text.image_token_bytes(image_dtype), *tiles, native)

    def partition(self, dtype: torch.dtype, max_length: int) -> Partition:
        """For a device map. A layer is never split, since it adds up tensors from several of its modules."""
        sizes = self.cache_sizes(dtype, torch.device("cuda"))
        parts = ["token_embd", "output", "output_norm", *(f"blk.{index}" for index in range(len(self.blk))), *TOWER]
        image_bytes = sizes.max_tiles * sizes.tile_tokens * sizes.image_token_bytes
        return Partition(parts, TOWER, sizes.token_bytes, image_bytes, dtype, max_length)

    def text_layout(self, device: torch.device) -> list[KeyValues]:
        shape, dtype = (2, 1, self.text_config.kv_heads, 0, self.text_config.head_size), self.output_norm.weight.dtype
        devices = [device_of(layer, device) for layer in self.blk if not layer.is_cross]
        return [KeyValues(*torch.empty(shape, dtype=dtype, device=each)) for each in devices]

    def decoder_modules(self) -> list[nn.Module]:
        return [module for name, child in self.named_children() if name not in TOWER for module in child.modules()]

    def decoding_weights(self, *, with_images: bool) -> list[nn.Parameter]:
        modules: list[nn.Module] = [self.output_norm, self.output]
        for layer in self.blk:
            if not layer.is_cross:
                modules.append(layer)
            elif with_images:
                modules += (part for name, part in layer.named_children() if not name.endswith(("k_proj", "v_proj")))
        return [parameter for module in modules for parameter in module.parameters()]

    def is_batch_invariant(self, *, with_images: bool) -> bool:
        return planner.is_batch_invariant(self, with_images=with_images)

    def plan(self, caller: Any, batch: ForwardBatch) -> Plan:
        if (decoder := planner.fused_decoder(caller, self, batch)) is None:
            return lambda batch: batch
        return lambda batch: decoder.attach(batch, rotations(batch.positions, self.text_config))

    def encode_image(self, caller: Any, image: TiledImage, device: torch.device) -> Encoding:
        config = self.tower.config
        inputs = image_inputs([[image]], config, device)
        pixels, aspect_id, real_tiles = inputs.values()
        tokens = len(image.tiles) * config.tile_tokens  # Real tiles come first.
        if planner.encodes_in_parts(caller, self, device):
            layers = yield from encoding_steps(self, caller, pixels[0], aspect_id[0], real_tiles[0], tokens)
        else:
            mark_dynamic(pixels, 2)
            mark_dynamic(real_tiles, 2)
            # Indices, since a slice would compile anew when it takes every tile.
            layers = caller(**inputs, image_tokens=mark_dynamic(torch.arange(tokens, device=device), 0)).image_kv
        devices = [device_of(layer, device) for layer in self.cross_layers]
        return [KeyValues(kv.keys.to(at), kv.values.to(at)) for kv, at in zip(layers, devices, strict=True)]

    def prefill_work(self, positions: range) -> float:
        text = self.text_config
        attention = 2 * (text.heads + text.kv_heads) * text.width + text.heads * (positions.start + positions.stop)
        return len(positions) * text.layers * (text.head_size * attention + 3 * text.width * text.ffn_width)

    def encoding_work(self, image: TiledImage, tiles_done: int) -> float:
        """The projector counts as one more layer."""
        vision, real = self.tower.config, len(image.tiles)
        tiles = min(real + 1, vision.max_tiles) if vision.alike_empty_tiles else vision.max_tiles
        per_token = vision.width * (4 * vision.width + 2 * vision.ffn_width + 2 * tiles * vision.tile_tokens)
        return ((vision.layers + vision.global_layers) * tiles + real - tiles_done) * vision.tile_tokens * per_token
