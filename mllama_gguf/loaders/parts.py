"""The models in a whole checkpoint, which holds a pipeline's transformer, VAE and text encoders under prefixes."""

import math
import re
from dataclasses import replace
from typing import TypeVar

from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.tensors import StoredTensor

File = TypeVar("File", bound=GGUFFile)

TRANSFORMER, VAE = "transformer", "vae"
HIGH_NOISE = "high_noise"  # Wan 2.2's transformer for the first steps, as stable-diffusion.cpp stores it.
_SHAPE_KEY = "comfy.gguf.orig_shape."
# As ComfyUI, stable-diffusion.cpp and Stability's checkpoints write them. A group's name is its part's.
_PREFIX = re.compile(
    r"(?P<transformer>(?:model\.)?diffusion_model\.)"
    r"|(?P<high_noise>model\.high_noise_diffusion_model\.)"
    r"|(?P<vae>first_stage_model\.|vae\.)"
    r"|(?P<clip_g>(?:cond_stage_model\.1|conditioner\.embedders\.1)\.(?:transformer\.)?)"
    r"|(?P<clip_l>(?:cond_stage_model|conditioner\.embedders\.0)\.(?:transformer\.)?)"
    r"|text_encoders\.(?P<named>\w+)\.(?:transformer\.)?"
)


def parts_of(file: File) -> dict[str, File]:
    """Each without its prefix, and in the shapes that its tensors had before a converter fitted them to blocks.

    The keys are `TRANSFORMER`, `HIGH_NOISE`, `VAE`, an encoder's own name, such as "t5xxl", and "" for no prefix.
    """
    parts: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in file.tensors.items():
        shape = tuple(file.metadata.get_list(_SHAPE_KEY + name, int, list(tensor.shape)))
        if math.prod(shape) != math.prod(tensor.shape) or min(shape, default=1) < 0:
            raise file.metadata.error(f"{_SHAPE_KEY}{name} is {shape}, but the tensor has the shape {tensor.shape}")
        match = _PREFIX.match(name)
        part = (match["named"] or match.lastgroup or "") if match else ""
        parts.setdefault(part, {})[name[match.end() if match else 0 :]] = replace(tensor, shape=shape)
    return {part: replace(file, tensors=tensors) for part, tensors in parts.items()}
