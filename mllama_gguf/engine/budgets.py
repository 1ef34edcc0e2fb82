"""How much memory the caches may take, and how long a prefill's chunks are."""

from dataclasses import dataclass
from typing import Self

import psutil
import torch

from mllama_gguf.engine.pool import Budget
from mllama_gguf.model import Mllama

IDLE_TILES = 16  # Four photographs.
_GPU_HEADROOM = 1 << 30  # Bytes, for activations and for encoding an image.


@dataclass(frozen=True)
class Budgets:
    text: Budget
    images: Budget
    tile_tokens: int
    chunk: int  # The most tokens of a prefill in one step, which bounds the memory for activations.
    shared_chunk: int  # The same while other calls are running, each of which waits for the step.

    @classmethod
    def of(cls, model: Mllama, dtype: torch.dtype, device: torch.device, max_length: int) -> Self:
        """Each cache gets half of the spare memory, and text at least `max_length` tokens."""
        config, share = model.text_config, _spare_bytes(model, device) // 2
        layer_bytes, cross = 2 * config.kv_heads * config.head_size * dtype.itemsize, len(config.cross_layers)
        text_limit = max(share // (layer_bytes * (config.layers - cross)), max_length)

        native = device.type == "cpu" and any(getattr(module, "native", False) for module in model.blk.modules())
        layer_bytes //= 2 if native and dtype == torch.float32 else 1  # See `Attention.compact`.
        image_limit = share // (layer_bytes * max(cross, 1))
        tile_tokens = model.v.config.tile_tokens if model.v else 0
        images = Budget(min(IDLE_TILES * tile_tokens, image_limit), image_limit)
        # Other kernels expand every weight for each chunk, so they gain more from long ones.
        chunks = (256, 64) if native else (512, 512)
        return cls(Budget(max_length, text_limit), images, tile_tokens, *chunks)


def _spare_bytes(model: Mllama, device: torch.device) -> int:
    """What a GPU has free, or else half of the memory that the weights leave."""
    weights = [weight for weight in model.parameters() if weight.is_cpu]
    if device.type != "cuda" or not torch.cuda.is_available():
        return max(psutil.virtual_memory().total - sum(weight.nbytes for weight in weights), 0) // 2
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(free - _GPU_HEADROOM, 0)
