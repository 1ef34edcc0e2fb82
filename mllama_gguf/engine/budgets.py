"""How much memory the caches may take, and how long a prefill's chunks are."""

from dataclasses import dataclass
from typing import Self

import psutil
import torch

from mllama_gguf.engine.model import Model
from mllama_gguf.engine.pool import Budget
from mllama_gguf.packing.memory import LEAST_RESERVED_TOKENS, MOST_RESERVED_TOKENS, free_bytes, working_bytes
from mllama_gguf.quant import gpu

IDLE_TILES = 16  # Four photographs.
_GPU_IDLE_TILES = 8  # A GPU has less memory to spare, and soon encodes an image again.
# Without the CPU kernels, each chunk expands every weight, which on a GPU takes as long as about 200 tokens' matmuls.
# So many tokens need about the memory of an image's encoding, which `working_bytes` covers.
_GPU_CHUNK = 2048


@dataclass(frozen=True)
class Budgets:
    text: Budget
    images: Budget
    tile_tokens: int
    chunk: int  # The most tokens of a prefill in one step, which bounds the memory for activations.
    shared_chunk: int  # The same while other calls are running, each of which waits for the step.
    # Whether a chunk ends where one more image comes into sight, so that it needs no mask.
    cuts_at_images: bool = False

    @classmethod
    def of(cls, model: Model, dtype: torch.dtype, device: torch.device, max_length: int) -> Self:
        """Each cache gets half of the spare memory, and text at least `max_length` tokens.

        A small GPU has room for one image first, then for the tokens that loading reserves, and then for more images.
        """
        spare, on_gpu = _spare_bytes(model, dtype, device), gpu.is_gpu(device)
        token_bytes, image_token_bytes, tile_tokens, tiles, native = model.cache_sizes(dtype, device)

        kept, first, for_images = max_length, 0, spare // 2
        if on_gpu:
            first = min(LEAST_RESERVED_TOKENS, max_length)
            kept = min(max((spare - tiles * tile_tokens * image_token_bytes) // token_bytes, first), max_length)
            for_images = max(min(for_images, spare - min(kept, MOST_RESERVED_TOKENS) * token_bytes), 0)
        text = Budget(kept, max(spare // 2 // token_bytes, kept), first)
        image_limit = for_images // max(image_token_bytes, 1)
        idle = (_GPU_IDLE_TILES if on_gpu else IDLE_TILES) * tile_tokens
        # Where they take nothing from the text, the pool starts with all of them and its padding, so that graphs last.
        is_roomy = on_gpu and idle * image_token_bytes <= min(for_images, spare - kept * token_bytes)
        images = Budget(min(idle, image_limit), image_limit, idle + 1 if is_roomy else 0)
        chunks = (256, 64) if native else (_GPU_CHUNK if on_gpu else 512, 512)
        return cls(text, images, tile_tokens, *chunks, cuts_at_images=on_gpu)


def _spare_bytes(model: Model, dtype: torch.dtype, device: torch.device) -> int:
    """What a GPU has free beside the work of a step, or else half of the memory that the weights leave."""
    if device.type == "cuda" and torch.cuda.is_available():
        return max(free_bytes(device) - working_bytes(dtype), 0)
    weights = [weight for weight in model.parameters() if weight.is_cpu]
    return max(psutil.virtual_memory().total - sum(weight.nbytes for weight in weights), 0) // 2
