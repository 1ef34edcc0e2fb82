"""transformers' processor for each family, from a projector's keys. Images go through Pillow, not torchvision."""

import math
from typing import Any

import transformers
from transformers.utils.import_utils import is_torchvision_available

from mllama_gguf.loaders import Metadata
from mllama_gguf.mllama.tiling import DEVIATION, MEAN
from mllama_gguf.transformers import no_videos
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings


def idefics3(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Any:
    keys, tower, original = checkpoint.vision_keys, config.vision_config, checkpoint.original.image_processor
    # Older projectors do not record it. SmolVLM and Idefics3 were published with four tiles a side.
    size = original.get("size", {})
    edge = size.get("longest_edge", 4 * tower.image_size) if isinstance(size, dict) else size
    sizes = {
        "size": {"longest_edge": keys.size("clip.vision.preproc_image_size", edge)},
        "max_image_size": {"longest_edge": tower.image_size},
    }
    images = transformers.Idefics3ImageProcessorPil.from_dict(original | sizes | _normalization(keys))
    tile_tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
    template = tokenizer.chat_template
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=tile_tokens, chat_template=template)


def mllama(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Any:
    tower, clips = config.vision_config, {"image_mean": list(MEAN), "image_std": list(DEVIATION)}
    sizes = {"size": _square(tower.image_size), "max_image_tiles": tower.max_num_tiles}
    images = transformers.MllamaImageProcessorPil.from_dict(clips | checkpoint.original.image_processor | sizes)
    processor: Any = transformers.MllamaProcessor(images, tokenizer, tokenizer.chat_template)
    processor.text_kwargs = {"add_special_tokens": False}  # It sees to a BOS itself, and the tokenizer would add one.
    return processor


def gemma3(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Any:
    own = {"size": _square(config.vision_config.image_size)} | _normalization(checkpoint.vision_keys)
    images = transformers.Gemma3ImageProcessorPil.from_dict(checkpoint.original.image_processor | own)
    return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, config.mm_tokens_per_image)


def qwen2_vl(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Any:
    images = _qwen_images(checkpoint, config, 4, 16384)
    return _qwen_processor("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", checkpoint, config, images, tokenizer)


def qwen3_vl(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Any:
    images = _qwen_images(checkpoint, config, 64, 16384)
    return _qwen_processor("Qwen3VLProcessor", "Qwen3VLVideoProcessor", checkpoint, config, images, tokenizer)


def _qwen_processor(
    name: str, for_videos: str, checkpoint: Checkpoint, config: Any, images: Any, tokenizer: Any
) -> Any:
    if not is_torchvision_available():
        return getattr(no_videos, name)(images, tokenizer, tokenizer.chat_template)
    videos = getattr(transformers, for_videos).from_dict(
        checkpoint.original.video_processor | _qwen(checkpoint, config)
    )
    return getattr(transformers, name)(images, tokenizer, videos, tokenizer.chat_template)


def _qwen_images(checkpoint: Checkpoint, config: Any, fewest_tokens: int, most_tokens: int) -> Any:
    """The numbers of an image's tokens are those that the family was published with. Few files record them."""
    keys, original, own = checkpoint.vision_keys, dict(checkpoint.original.image_processor), _qwen(checkpoint, config)
    size, token_pixels = original.get("size") or {}, (own["patch_size"] * own["merge_size"]) ** 2
    own["size"] = {}
    for edge, bound, tokens in (
        ("shortest_edge", "min_pixels", fewest_tokens),
        ("longest_edge", "max_pixels", most_tokens),
    ):
        recorded = keys.size(f"clip.vision.image_{bound}", tokens * token_pixels, limit=1 << 32)
        own["size"][edge] = original.pop(bound, None) or size.get(edge) or size.get(bound) or recorded
    return transformers.Qwen2VLImageProcessorPil.from_dict(original | own)


def _qwen(checkpoint: Checkpoint, config: Any) -> Settings:
    sizes = {"patch_size": config.vision_config.patch_size, "merge_size": config.vision_config.spatial_merge_size}
    return sizes | _normalization(checkpoint.vision_keys)


def _square(side: int) -> Settings:
    return {"height": side, "width": side}


def _normalization(keys: Metadata) -> Settings:
    mean, std = (keys.get_list(f"clip.vision.image_{name}", float) for name in ("mean", "std"))
    if not (len(mean) == len(std) == 3 and all(map(math.isfinite, mean + std)) and min(std) > 0):
        raise keys.error(f"an RGB image cannot be normalized with the mean {mean[:4]} and the deviation {std[:4]}")
    return {"image_mean": mean, "image_std": std}
