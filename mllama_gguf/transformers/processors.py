"""transformers' processor for each family, from a projector's keys. They use Pillow, so torchvision is not needed."""

import math
from typing import Any

from transformers import Idefics3Processor, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from mllama_gguf.loaders import Metadata
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings


def idefics3(checkpoint: Checkpoint, config: Any, tokenizer: PreTrainedTokenizerFast) -> Idefics3Processor:
    keys, tower, original = checkpoint.vision_keys, config.vision_config, checkpoint.original.image_processor
    # Older projectors do not record it. SmolVLM and Idefics3 were published with four tiles a side.
    size = original.get("size", {})
    edge = size.get("longest_edge", 4 * tower.image_size) if isinstance(size, dict) else size
    sizes = {
        "size": {"longest_edge": keys.size("clip.vision.preproc_image_size", edge)},
        "max_image_size": {"longest_edge": tower.image_size},
    }
    images = Idefics3ImageProcessorPil.from_dict(original | sizes | _normalization(keys))
    tile_tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
    return Idefics3Processor(images, tokenizer, image_seq_len=tile_tokens, chat_template=tokenizer.chat_template)


def _normalization(keys: Metadata) -> Settings:
    mean, std = (keys.get_list(f"clip.vision.image_{name}", float) for name in ("mean", "std"))
    if not (len(mean) == len(std) == 3 and all(map(math.isfinite, mean + std)) and min(std) > 0):
        raise keys.error(f"an RGB image cannot be normalized with the mean {mean[:4]} and the deviation {std[:4]}")
    return {"image_mean": mean, "image_std": std}
